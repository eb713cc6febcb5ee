"""Datasets that are made from others: a choice of episodes (`Subset`), and a concatenation (`JoinedSource`)."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np

from diffusion_policy.datasets.columns import TASK_NUMBER, Texts, Units, arms, units_by_arm
from diffusion_policy.datasets.source import Column, EpisodeSource, is_trial_data
from diffusion_policy.errors import DataError, SettingsError, some
from diffusion_policy.runtime.frame_sizes import resized
from diffusion_policy.spec import FRAMES, same_aspect_ratio

Episodes = str | int | Iterable[int] | None
"""A choice of episodes: numbers, or text such as "0-9,20", whose ranges include both ends."""

MOST_TASKS_LISTED = 20


class Subset(EpisodeSource):
    """The episodes of `whole` selected by `kept`, bool (episodes,), not renumbered. Closing it closes `whole`."""

    def __init__(self, whole: EpisodeSource, kept: np.ndarray) -> None:
        self._whole, self._kept = whole, kept
        lengths = np.diff(whole.episode_ends, prepend=0)
        self._firsts = (whole.episode_ends - lengths)[kept].tolist()
        super().__init__(
            whole.path,
            whole.columns,
            np.cumsum(lengths[kept]),
            whole.attributes,
            fps=whole.fps,
            action_keys=whole.action_keys,
            bookkeeping=whole.bookkeeping,
            validation_episodes=np.flatnonzero(np.isin(np.flatnonzero(kept), whole.validation_episodes or ())).tolist(),
            episode_numbers=whole.episode_numbers[kept],
        )
        self.warnings, self.quick_to_read = whole.warnings, whole.quick_to_read
        self.columns, self.doubtful = whole.columns, whole.doubtful  # Shared, for `take_as_image`.
        self.reading_threads, self.next_number = whole.reading_threads, whole.next_number

    def origin(self) -> tuple[EpisodeSource, np.ndarray]:
        whole, indices = self._whole.origin()
        return whole, indices[self._kept]

    def has_clips(self, key: str) -> bool:
        return self._whole.has_clips(key)

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        self._require_rows(key, start, stop)
        return np.concatenate([self._whole.read(key, *span) for span in self._spans(start, stop)])

    def read_stored(self, key: str, start: int, stop: int) -> np.ndarray:
        self._require_rows(key, start, stop)
        return self._read(key, start, stop)

    def take_as_image(self, key: str) -> None:
        self._whole.take_as_image(key)

    def take_as_range_data(self, key: str) -> None:
        self._whole.take_as_range_data(key)

    def instructions(self) -> Texts | None:
        if self.instruction is not None:
            return super().instructions()
        texts = self._whole.instructions()
        return texts and texts.at(self._kept_rows())

    def number_from(self, first: int) -> None:
        super().number_from(first)
        self._whole.number_from(first)

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        size, done = self._whole._block_rows(key), 0
        for start, stop in self._spans(0, self.steps):
            while start < stop:
                rows = min(size - start % size, stop - start)
                yield done, done + rows
                start, done = start + rows, done + rows

    def holds_numbers(self, key: str) -> bool:
        return self._whole.holds_numbers(key)

    def signature(self, key: str | None = None) -> str:
        return hashlib.sha256(self._whole.signature(key).encode() + self._kept.tobytes()).hexdigest()

    def close(self) -> None:
        self._whole.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        return np.concatenate([self._whole.read_stored(key, *span) for span in self._spans(start, stop)])

    def _read_text(self, key: str) -> Texts:
        return self._whole.read_text(key).at(self._kept_rows())

    def _kept_rows(self) -> np.ndarray:
        return np.repeat(self._kept, np.diff(self._whole.episode_ends, prepend=0))

    def _block_rows(self, key: str) -> int:
        return self._whole._block_rows(key)

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Map rows `start:stop` of the subset to (start, stop) ranges in the whole dataset, merging adjacent ranges."""
        spans: list[tuple[int, int]] = []
        for episode, step, part in self._by_episode(start, stop):
            first = self._firsts[episode] + step
            end = first + part.stop - part.start
            spans.append((spans.pop()[0] if spans and spans[-1][1] == first else first, end))
        return spans or [(0, 0)]


def chosen_episodes(sources: list[EpisodeSource], episodes: Episodes, skipped: Episodes) -> list[EpisodeSource]:
    """Apply --episodes and --skip-episodes to the sources, after numbering their episodes consecutively."""
    count = 0
    for source in sources:
        source.number_from(count)
        count = source.next_number
    kept = np.ones(sum(len(source.episode_numbers) for source in sources), bool)
    if episodes is not None:
        kept &= named_episodes(sources, episodes, "--episodes")
    if skipped is not None:  # To skip one that is already left out is no mistake.
        kept &= ~named_episodes(sources, skipped, "--skip-episodes", may_be_left_out=True)
    if not kept.any():
        raise SettingsError("--episodes and --skip-episodes leave no episode. Keep at least one.")
    masks = np.split(kept, np.cumsum([len(source.episode_numbers) for source in sources])[:-1])
    return [
        source if mask.all() else Subset(source, mask)
        for source, mask in zip(sources, masks, strict=True)
        if mask.any()
    ]


def named_episodes(
    sources: list[EpisodeSource], given: str | int | Iterable[int], flag: str, *, may_be_left_out: bool = False
) -> np.ndarray:
    """Mark the episodes that `given` names, bool (episodes,), across `sources` whose numbering is consecutive."""
    numbers = np.concatenate([source.episode_numbers for source in sources])
    named, count = np.zeros(len(numbers), bool), sources[-1].parts[-1].next_number
    for first, last in _ranges(given, flag):
        within = (first <= numbers) & (numbers <= last)
        if last >= count or not (may_be_left_out or within.any()):
            raise SettingsError(
                f"{flag} names episode {last}, which {' + '.join(str(each.path) for each in sources)} lacks. "
                f"Choose from {as_ranges(numbers.tolist())}."
            )
        named |= within
    return named


def as_text(given: str | int | Iterable[int], name: str) -> str:
    """Format a choice of episodes as it would be written in a flag. `name` is the setting to blame in an error."""
    return ",".join(f"{first}" + f"-{last}" * (last > first) for first, last in _ranges(given, name))


def _ranges(given: str | int | Iterable[int], flag: str) -> list[tuple[int, int]]:
    """Parse a choice of episodes into the first and the last number of each range."""
    words = given.split(",") if isinstance(given, str) else map(str, given if isinstance(given, Iterable) else [given])
    ranges = []
    for word in filter(None, words):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise SettingsError(f"Cannot read {word!r} in {flag}. Give numbers from 0 and rising ranges, as in 0-9,20.")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def as_ranges(numbers: Iterable[int]) -> str:
    """Format episode numbers as compact ranges, such as "0-9,20"."""
    rising = np.unique(list(numbers))
    runs = np.split(rising, np.flatnonzero(np.diff(rising) > 1) + 1)
    return ",".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs if len(run))


class JoinedSource(EpisodeSource):
    """Several datasets end to end, with the columns that all of them have. Closing it closes them.

    Where a camera was recorded at several sizes, its frames are read at the smallest.
    """

    def __init__(self, parts: Sequence[EpisodeSource]) -> None:
        parts = self._parts = [each for part in parts for each in part.parts]
        first = parts[0]
        cameras = {key for part in parts for key, column in part.columns.items() if column.kind == "image"}
        for part in parts:
            for key in part.doubtful & cameras:
                part.take_as_image(key)
        columns = {
            key: min((part.columns[key] for part in parts), key=lambda each: each.shape)
            for key, column in first.columns.items()
            if all(key in part.columns and _alike(part.columns[key], column) for part in parts)
        }
        for pair in combinations(parts, 2):
            _require_compatible(*pair)
        _require_same_units(parts)
        tasks, self._task_numbers, notes = _joined_tasks(parts) if TASK_NUMBER in columns else ({}, [], [])
        if self._task_numbers is None:
            del columns[TASK_NUMBER]
        self._starts = np.cumsum([0, *(part.steps for part in parts)]).tolist()
        ends = np.concatenate([part.episode_ends + start for part, start in zip(parts, self._starts, strict=False)])
        shared = {
            key: value
            for key, value in first.attributes.items()
            if all(part.attributes.get(key) == value for part in parts)
        }
        if "source" not in shared:
            shared["source"] = " and ".join(
                dict.fromkeys(str(part.attributes.get("source", "unlabelled")) for part in parts)
            )
        if tasks:
            shared["tasks"] = {str(number): text for number, text in tasks.items()}
        names = [part.path.name for part in parts]
        path = first.path.with_name(" + ".join(names if len(parts) < 5 else [names[0], f"{len(parts) - 1} more"]))
        numbers = [part.episode_numbers for part in parts]
        # Parts that were numbered to follow one another keep their numbers. Others are counted afresh.
        rising = (np.diff(np.concatenate(numbers)) > 0).all()
        super().__init__(
            path, columns, ends, shared, warnings=notes, episode_numbers=np.concatenate(numbers) if rising else None
        )
        self.warnings[:0] = [text for part in parts for text in part.warnings]
        self.fps = next((part.fps for part in parts if part.fps), None)
        self.action_keys = tuple(key for key in first.action_keys if key in columns)
        self.bookkeeping = frozenset().union(*(part.bookkeeping for part in parts))
        self.doubtful = set(columns).intersection(*(part.doubtful for part in parts))
        self.quick_to_read = all(part.quick_to_read for part in parts)
        self.reading_threads = min(part.reading_threads for part in parts)
        before = np.cumsum([0, *(len(part.episode_ends) for part in parts)]).tolist()
        validation = [
            count + n for part, count in zip(parts, before, strict=False) for n in part.validation_episodes or ()
        ]
        self.validation_episodes = tuple(validation) or None
        numeric = {key for part in parts for key, column in part.columns.items() if column.kind != "text"}
        self.unshared = sorted(numeric - columns.keys() - self.bookkeeping)

    @property
    def parts(self) -> Sequence[EpisodeSource]:
        return self._parts

    def take_as_image(self, key: str) -> None:
        for part in self.parts:
            part.take_as_image(key)
        self.doubtful.remove(key)
        self.columns[key] = self.parts[0].columns[key]

    def take_as_range_data(self, key: str) -> None:
        for part in self.parts:
            part.take_as_range_data(key)
        self.columns[key] = self.parts[0].columns[key]

    def instructions(self) -> Texts | None:
        texts = [part.instructions() for part in self.parts]
        blanks = (Texts(("",), np.zeros(part.steps, np.int64)) for part in self.parts)
        return Texts.joined([own or none for own, none in zip(texts, blanks, strict=True)]) if any(texts) else None

    def holds_numbers(self, key: str) -> bool:
        return all(part.holds_numbers(key) for part in self.parts)

    def signature(self, key: str | None = None) -> str:
        return hashlib.sha256(" ".join(part.signature(key) for part in self.parts).encode()).hexdigest()

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        for part, offset in zip(self.parts, self._starts, strict=False):
            yield from ((offset + start, offset + stop) for start, stop in part.blocks(key))

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        pieces = [
            self._part_rows(index, key, max(start - offset, 0), min(stop - offset, part.steps))
            for index, (part, offset) in enumerate(zip(self.parts, self._starts, strict=False))
            if start < offset + part.steps and stop > offset
        ]
        return np.concatenate(pieces) if pieces else self._part_rows(0, key, 0, 0)

    def _read_text(self, key: str) -> Texts:
        return Texts.joined([part.read_text(key) for part in self.parts])

    def _part_rows(self, index: int, key: str, start: int, stop: int) -> np.ndarray:
        rows = self.parts[index].read(key, start, stop)
        if (column := self.columns[key]).kind in FRAMES:
            return resized(rows, (column.shape[0], column.shape[1]))
        if key != TASK_NUMBER or not self._task_numbers or not len(rows):
            return rows
        return np.vectorize(self._task_numbers[index].get, otypes=[rows.dtype])(rows)


def _alike(one: Column, other: Column) -> bool:
    """Whether two columns can be joined. Kinds must match, or numbers of a camera's shape would be rounded to uint8."""
    if one.kind != other.kind:
        return False
    return same_aspect_ratio(one.shape, other.shape) if one.kind in FRAMES else one.shape == other.shape


def _joined_tasks(parts: Sequence[EpisodeSource]) -> tuple[dict[int, str], list[dict[int, int]] | None, list[str]]:
    """Merge the parts' task lists. Returns each number's text, each part's map to the new numbers, and warnings.

    The list of maps is empty if no number changes, and None if the numbers collide and nothing says what they mean.
    """
    try:
        used = [np.unique(part.read_all(TASK_NUMBER)).astype(int).tolist() for part in parts]
    except DataError:
        return {}, None, []
    texts = [each if isinstance(each := part.attributes.get("tasks"), dict) else {} for part in parts]
    if not all(str(number) in named for numbers, named in zip(used, texts, strict=True) for number in numbers):
        if len(set().union(*used)) == sum(map(len, used)):
            return {}, [], []
        return (
            {},
            None,
            [
                f"The datasets use the same numbers in {TASK_NUMBER!r}, and not all say what they mean, so it is "
                "left out. To keep it, give each dataset its list of tasks, or numbers of its own."
            ],
        )
    numbers_of: dict[str, int] = {}
    for numbers, named in zip(used, texts, strict=True):
        for number in numbers:
            taken = numbers_of.values()
            numbers_of.setdefault(str(named[str(number)]), max(taken) + 1 if number in taken else number)
    new = [{old: numbers_of[str(named[str(old)])] for old in each} for each, named in zip(used, texts, strict=True)]
    tasks = {number: text for text, number in numbers_of.items()}
    if all(old == number for each in new for old, number in each.items()):
        return tasks, [], []
    listed = some([f"{number}: {text}" for number, text in sorted(tasks.items())], MOST_TASKS_LISTED)
    return tasks, new, [f"The datasets number their tasks differently, so {TASK_NUMBER!r} is renumbered: {listed}."]


def _require_compatible(first: EpisodeSource, other: EpisodeSource) -> None:
    pairs: dict[str, tuple[object, object]] = {}
    for key in sorted((first.columns.keys() & other.columns.keys()) - first.bookkeeping):
        one, two = first.columns[key], other.columns[key]
        if one.kind == two.kind in FRAMES and not _alike(one, two):
            raise DataError(
                f"{first.path} and {other.path} cannot be joined: the shape of {key!r} is {one.shape} in one and "
                f"{two.shape} in the other. Frames may have any size, but must have the same proportions. Record them "
                "alike, or train on one."
            )
        if not {"other", "text"} & {one.kind, two.kind} and not _alike(one, two):
            pairs[f"the shape of {key!r}"] = one.shape, two.shape
        if one.names and two.names:
            pairs[f"the entries of {key!r}"] = one.names, two.names
    if first.fps and other.fps:
        pairs["the frame rate"] = round(first.fps, 1), round(other.fps, 1)
    pairs["env_kwargs"] = first.attributes.get("env_kwargs") or {}, other.attributes.get("env_kwargs") or {}
    for what, (one_value, two_value) in sorted(pairs.items()):
        if one_value != two_value:
            raise DataError(
                f"{first.path} and {other.path} cannot be joined: {what} is {one_value} in one and {two_value} in the "
                "other. Record or convert them alike, or train on one."
            )


def _require_same_units(parts: Sequence[EpisodeSource]) -> None:
    """Refuse to join arms recorded in different units. LeRobot changed its units and kept the joints' names."""
    for (first, ones), (other, twos) in combinations([(part, _joint_units(part)) for part in parts], 2):
        for key, side in sorted(ones.keys() & twos.keys()):
            if (one := ones[key, side]) != (two := twos[key, side]):
                raise DataError(
                    f"{first.path} and {other.path} cannot be joined: the joints of {key!r} are {one} in one and "
                    f"{two} in the other. Record them with the same use_degrees, or train on one."
                )


def _joint_units(part: EpisodeSource) -> dict[tuple[str, str], Units]:
    """Map (column, arm prefix) to the arm's joint units, for each arm whose units can be inferred from its values."""
    found: dict[tuple[str, str], Units] = {}
    # A trial's actions are not encoder readings, and may exceed 100, the limit of normalized readings.
    unread = part.bookkeeping.union(part.action_keys if is_trial_data(part) else ())
    for key, column in part.columns.items():
        if column.names and arms(column.names) and key not in unread:
            with suppress(DataError):  # Reading this column reports the error, and other columns stay usable.
                found |= {(key, side): each for side, each in units_by_arm(column.names, part.read_all(key)).items()}
    return found
