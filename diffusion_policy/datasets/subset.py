"""Some of a dataset's episodes, as a dataset."""

import hashlib
import re
from collections.abc import Iterable, Iterator

import numpy as np

from diffusion_policy.datasets.columns.texts import Texts
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError

Episodes = str | int | Iterable[int] | None
"""Numbers, or text such as "0-9,20", whose ranges include both ends."""


class Subset(EpisodeSource):
    """The episodes of `whole` that `kept`, bool (episodes,), marks. They keep their numbers. Closing closes `whole`."""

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
        whole, places = self._whole.origin()
        return whole, places[self._kept]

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

    def take_as_ranged(self, key: str) -> None:
        self._whole.take_as_ranged(key)

    def instructions(self) -> Texts | None:
        if self.instruction is not None:
            return super().instructions()
        told = self._whole.instructions()
        return told and told.at(self._kept_rows())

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
        """Where these rows lie in the whole, in as few stretches as can be."""
        spans: list[tuple[int, int]] = []
        for episode, step, part in self._by_episode(start, stop):
            first = self._firsts[episode] + step
            end = first + part.stop - part.start
            spans.append((spans.pop()[0] if spans and spans[-1][1] == first else first, end))
        return spans or [(0, 0)]


def chosen_episodes(sources: list[EpisodeSource], episodes: Episodes, skipped: Episodes) -> list[EpisodeSource]:
    """What `--episodes` and `--skip-episodes` leave of each source. The numbers of each run on from the one before."""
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
    """bool (episodes,): which episodes of all the sources `flag` names. Their numbers already run on."""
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
    """A choice of episodes as its flag would give it. `name` is its keyword."""
    return ",".join(f"{first}" + f"-{last}" * (last > first) for first, last in _ranges(given, name))


def _ranges(given: str | int | Iterable[int], flag: str) -> list[tuple[int, int]]:
    """The first and the last number of each range."""
    words = given.split(",") if isinstance(given, str) else map(str, given if isinstance(given, Iterable) else [given])
    ranges = []
    for word in filter(None, words):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise SettingsError(f"Cannot read {word!r} in {flag}. Give numbers from 0 and rising ranges, as in 0-9,20.")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def as_ranges(numbers: Iterable[int]) -> str:
    """The shortest text for these numbers, such as "0-9,20"."""
    rising = np.unique(list(numbers))
    runs = np.split(rising, np.flatnonzero(np.diff(rising) > 1) + 1)
    return ",".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs if len(run))
