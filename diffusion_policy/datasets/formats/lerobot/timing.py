"""Matching each row of a LeRobot table to a frame of its video, and reporting episodes that cannot be matched."""

from dataclasses import dataclass, field

import numpy as np

from diffusion_policy.datasets.formats.lerobot.meta import Span
from diffusion_policy.datasets.video import ROUNDING_S, Video, nearest

SPARE_ROWS = 1
"""The extra video frames tolerated after the last row, as a camera often stops one frame late. With more, the surplus
could equally be at the start, so the alignment is unknown."""
START_TOLERANCE = 0.2
"""How far an episode's start may be from a frame, as a fraction of a step. Beyond it, the true frame is unknown."""


@dataclass(frozen=True)
class Claim:
    """The part of a video file that the metadata assigns to one episode."""

    index: int
    span: Span
    length: int
    times_s: np.ndarray | None
    """The rows' times since the episode's start. None if the episode is left out, and only takes up room."""


@dataclass
class Matches:
    frames: dict[int, np.ndarray] = field(default_factory=dict)
    """The frame number of each row, by the episode's index."""
    faults: dict[int, str] = field(default_factory=dict)
    """The fault of each episode that could not be matched, by its index, worded to follow "Episode 3"."""
    unclaimed: int = 0
    """The number of frames after the last episode's end."""


def match(video: Video, claims: list[Claim], fps: float) -> Matches:
    """Assign a frame to each row. `claims` are all the episodes in this video, in the order of their indices."""
    count, matches = len(video.times_s), Matches()
    ends = np.cumsum([claim.length for claim in claims]).tolist()
    # Each episode's frame range if the video held exactly these episodes in order, with one frame per row.
    tiles = [range(end - claim.length, end) for claim, end in zip(claims, ends, strict=True)]
    tiled = ends[-1] == count
    if tiled and _only_drift(video, claims, fps):
        spans = tiles
    else:
        spans = _listed_spans(video, claims, fps)
        # An episode whose listed times agree with that range is right, so an overlap is the other episode's fault.
        agreed = {claim.index for claim, span, tile in zip(claims, spans, tiles, strict=True) if tiled and span == tile}
        faults = _misplaced(video, claims, spans, fps)
        matches.faults = {index: fault for index, fault in faults.items() if index not in agreed}
    for claim, span in zip(claims, spans, strict=True):
        if claim.times_s is not None and claim.index not in matches.faults:
            found = _within(video, span, claim.times_s, fps)
            if isinstance(found, str):
                matches.faults[claim.index] = found
            else:
                matches.frames[claim.index] = found
    if matches.faults and tiled:
        # The times are then in doubt, and a wrong one moves the episodes after it, though each looks right by itself.
        for claim, span, tile in zip(claims, spans, tiles, strict=True):
            if span != tile and matches.frames.pop(claim.index, None) is not None:
                matches.faults[claim.index] = (
                    f"is listed at frame {span.start}, but the lengths of the episodes before it end at {tile.start}"
                )
    matches.unclaimed = count - max(span.stop for span in spans)
    return matches


def _only_drift(video: Video, claims: list[Claim], fps: float) -> bool:
    """Whether each episode's listed start and end are within one frame of the previous time plus the duration.

    Writers add up the durations of the files that they joined, and the errors add up too.
    """
    # The mean, as the error of a jittery video's median would grow with an episode's length.
    period_s, due_s = video.times_s[-1] / (len(video.times_s) - 1) if video.period_s else 1 / fps, 0.0
    most_s = period_s - 2 * ROUNDING_S
    for claim in claims:
        start_s = due_s if claim.span.start_s is None else claim.span.start_s
        duration_s = claim.length * period_s
        end_s = start_s + duration_s if claim.span.end_s is None else claim.span.end_s
        if abs(start_s - due_s) > most_s or (len(claims) > 1 and abs(end_s - start_s - duration_s) > most_s):
            return False
        due_s = end_s
    return True


def _listed_spans(video: Video, claims: list[Claim], fps: float) -> list[range]:
    """Each episode's frames by its listed times. If its end is missing or too early, it lasts until the next starts."""
    edges_s = np.append(video.times_s, video.times_s[-1] + (video.period_s or 1 / fps))
    starts_s = np.array([claim.span.start_s or 0 for claim in claims])
    later_s = np.append(np.sort(starts_s), np.inf)
    following_s = later_s[np.searchsorted(later_s, starts_s, side="right")]
    ends_s = np.array([np.nan if claim.span.end_s is None else claim.span.end_s for claim in claims])
    lasts_s = starts_s + [0 if claim.times_s is None else np.ptp(claim.times_s) for claim in claims]
    overrun = (lasts_s > ends_s - 0.5 / fps) & (ends_s < following_s)
    starts = nearest(edges_s, starts_s)
    stops = nearest(edges_s, np.where(np.isnan(ends_s) | overrun, following_s, ends_s))
    return list(map(range, starts.tolist(), stops.tolist()))


def _misplaced(video: Video, claims: list[Claim], spans: list[range], fps: float) -> dict[int, str]:
    if len(claims) > 1 and any(claim.span.start_s is None for claim in claims):
        rows = sum(claim.length for claim in claims)
        fault = f"has no from_timestamp, in a video of {len(video.times_s)} frames for {rows} rows"
        return dict.fromkeys((claim.index for claim in claims), fault)
    faults = {}
    deviations_s = np.abs(np.diff(video.times_s) - video.period_s)
    jitter_s = deviations_s[deviations_s < video.period_s - ROUNDING_S].max(initial=0)  # A dropped frame is no jitter.
    furthest: tuple[Claim, range] | None = None
    for claim, span in sorted(zip(claims, spans, strict=True), key=lambda pair: pair[1].start):
        if not span:
            continue
        start_s = claim.span.start_s or 0
        if (off_s := abs(video.times_s[span.start] - start_s)) > START_TOLERANCE / fps + jitter_s:
            faults[claim.index] = f"starts at {start_s:.3f} s, which is {1000 * off_s:.0f} ms from the nearest frame"
        if furthest and span.start < furthest[1].stop:
            for one, other in ((claim, furthest[0]), (furthest[0], claim)):
                faults[one.index] = f"claims frames that episode {other.index} claims too"
        if not furthest or span.stop > furthest[1].stop:
            furthest = claim, span
    return faults


def _within(video: Video, span: range, rows_s: np.ndarray, fps: float) -> np.ndarray | str:
    """The frame number for each row time in `rows_s` (seconds from the start of `span`), or a message if none fits."""
    counts = f"has {len(rows_s)} rows and {len(span)} frames"
    if not span:
        return f"{counts}: the video ends before it does" if span.start == len(video.times_s) else counts
    origin_s = video.times_s[span.start]
    frames_s = video.times_s[span.start : span.stop] - origin_s
    if len(span) == len(rows_s):
        # An evenly timed video has one frame per row, whatever its rate. An uneven one must be matched by time.
        even = np.abs(np.diff(frames_s) - video.period_s).max(initial=0) < video.period_s / 4 + ROUNDING_S
        if even or np.abs(frames_s - (rows_s - rows_s[0])).max() < 1 / fps - ROUNDING_S:
            return np.arange(span.start, span.stop)
    if not -1 / fps < rows_s[0] <= frames_s[-1]:  # A clock that did not start with the episode.
        rows_s = rows_s - rows_s[0]
    numbers = span.start + nearest(frames_s, rows_s)
    if (far := video.too_far(numbers, origin_s + rows_s, 1 / fps)).any():
        step = int(far.argmax())
        fault = "its part of the video ends before it does" if rows_s[step] > frames_s[-1] else "a frame is missing"
        return f"{counts}: {fault}, at step {step} ({rows_s[step]:.3f} s)"
    if (spare_s := frames_s[-1] - rows_s[-1]) > (SPARE_ROWS + 1) / fps - (video.period_s or 1 / fps) / 4:
        return f"{counts}, which go on for {spare_s:.2f} s after its last row and may hold another take"
    return numbers
