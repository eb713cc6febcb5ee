"""Several datasets as one, with their episodes in order."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np

from diffusion_policy.datasets.columns.texts import TASK_NUMBER, Texts
from diffusion_policy.datasets.interventions import is_trial_data
from diffusion_policy.datasets.lerobot.units import Units, arms, units_by_arm
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.source import Column, EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.frame_sizes import resized
from diffusion_policy.spec import FRAMES, same_aspect_ratio

MOST_TASKS_LISTED = 20


class JoinedSource(EpisodeSource):
    """It has the columns that all of `parts` have, and closes them when it is closed.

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

    def take_as_ranged(self, key: str) -> None:
        for part in self.parts:
            part.take_as_ranged(key)
        self.columns[key] = self.parts[0].columns[key]

    def instructions(self) -> Texts | None:
        told = [part.instructions() for part in self.parts]
        untold = (Texts(("",), np.zeros(part.steps, np.int64)) for part in self.parts)
        return Texts.joined([own or none for own, none in zip(told, untold, strict=True)]) if any(told) else None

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
            self._part_rows(place, key, max(start - offset, 0), min(stop - offset, part.steps))
            for place, (part, offset) in enumerate(zip(self.parts, self._starts, strict=False))
            if start < offset + part.steps and stop > offset
        ]
        return np.concatenate(pieces) if pieces else self._part_rows(0, key, 0, 0)

    def _read_text(self, key: str) -> Texts:
        return Texts.joined([part.read_text(key) for part in self.parts])

    def _part_rows(self, place: int, key: str, start: int, stop: int) -> np.ndarray:
        rows = self.parts[place].read(key, start, stop)
        if (column := self.columns[key]).kind in FRAMES:
            return resized(rows, (column.shape[0], column.shape[1]))
        if key != TASK_NUMBER or not self._task_numbers or not len(rows):
            return rows
        return np.vectorize(self._task_numbers[place].get, otypes=[rows.dtype])(rows)


def _alike(one: Column, other: Column) -> bool:
    """The kind counts too: numbers of a camera's shape would be rounded to its bytes."""
    if one.kind != other.kind:
        return False
    return same_aspect_ratio(one.shape, other.shape) if one.kind in FRAMES else one.shape == other.shape


def _joined_tasks(parts: Sequence[EpisodeSource]) -> tuple[dict[int, str], list[dict[int, int]] | None, list[str]]:
    """What each task number means in the whole, each part's numbers in the whole, and what to say of that.

    The second is empty if no number changes, and None if the numbers collide and nothing says what they mean.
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
    """LeRobot changed the units of its arms and kept their names, so old and new recordings look alike."""
    for (first, ones), (other, twos) in combinations([(part, _joint_units(part)) for part in parts], 2):
        for key, side in sorted(ones.keys() & twos.keys()):
            if (one := ones[key, side]) != (two := twos[key, side]):
                raise DataError(
                    f"{first.path} and {other.path} cannot be joined: the joints of {key!r} are {one} in one and "
                    f"{two} in the other. Record them with the same use_degrees, or train on one."
                )


def _joint_units(part: EpisodeSource) -> dict[tuple[str, str], Units]:
    """The units of each arm whose values show them, by its column and its side."""
    found: dict[tuple[str, str], Units] = {}
    # A policy's commands are no readings, and may pass the 100 at which normalized ones end.
    unread = part.bookkeeping.union(part.action_keys if is_trial_data(part) else ())
    for key, column in part.columns.items():
        if column.names and arms(column.names) and key not in unread:
            with suppress(DataError):  # Reading the column will say why, and the others can be read.
                found |= {(key, side): each for side, each in units_by_arm(column.names, part.read_all(key)).items()}
    return found
