"""Finding the objects in each demonstration's first frame, as labels for a detector.

An object is whatever lies at a fixed offset from where a hand goes later. Let d_e (height, width, 3) be the first frame
of episode e minus the empty scene, blurred, and h_e(s) a hand's pixel at stage s. Over n episodes, an offset o has

    score(s, o) = sum over colours of  mean_e[d_e(h_e(s) + o)]^2 - var_e[d_e(h_e(s) + o)] / n,

which is an unbiased estimate of the squared mean. It is near zero unless the same thing lies there in most episodes.

1. Erase the robot from each d_e: the regions that score highly at stage 0 and reach a hand.
2. Take the best hand, later stage and offset, and refine each episode's h_e(s) + o by template matching.
3. If the centroid of the blob around that point keeps no fixed offset from it, the object turns. Add the centroid.
4. Erase a disc around the point and go back to 2, until the score is weak. Last, look for one small marker.

Lengths in this file's constants are fractions of the frame's longer side.
"""

from dataclasses import dataclass

import cv2
import numpy as np

MIN_EPISODES = 5
FRAME_BLUR, SCORE_BLUR = 0.01, 0.012
"""The standard deviations of the Gaussian blurs on d and on the score."""
MAX_OFFSET = 0.3
"""The largest offset between an object and the hand's pixel."""
PATCH_RADIUS = 0.04
"""The radius of the image patch that serves as an object's template."""
SEARCH_RADIUS = 0.035
"""How far one round of template matching may move a point."""
MATCHING_ROUNDS = 3
HAND_RADIUS = 0.06
"""A region that comes this near to a hand at the start is part of the robot."""
SAME_LEVELS = 20
"""Two colours count as the same if no channel differs by this many levels, out of 255."""
MIN_RELATIVE_SCORE = 0.08
"""Each object after the first must reach this fraction of the first object's score."""
MIN_TURNING = 0.015
"""An object's angle varies if the offset from its grasped point to its centroid varies this much between episodes."""


@dataclass(frozen=True)
class Candidate:
    places: np.ndarray
    """(episodes, 2): the x and y of a point of an object in each first frame, in pixels."""
    offset: np.ndarray
    """(2,): the point's median offset in pixels from the hand, at the stage when the hand reaches the object."""


def find_objects(first_frames: np.ndarray, later_frames: np.ndarray, hands: np.ndarray, most: int) -> list[Candidate]:
    """Find up to `most` objects, and a small marker. An object that turns gives two candidates, which show its angle.

    `first_frames` is uint8 (episodes, height, width, 3), and `later_frames` (frames, height, width, 3) are from later
    in the episodes. `hands` is (episodes, stages, hands, 2), in pixels.
    """
    side = max(first_frames.shape[1:3])
    differences = first_frames.astype(np.float32) - _background(first_frames, later_frames)
    changes = _blurred(differences)
    reach, anchors = round(MAX_OFFSET * side), hands.reshape(len(hands), -1, 2).transpose(1, 0, 2)
    at_start, later = anchors[: hands.shape[2]], anchors[hands.shape[2] :]

    # Where starting poses vary, the robot itself lies at one offset from its hands. It is not an object.
    strongest = max(_scores(changes, each, reach).max() for each in later)
    for pixels in at_start:
        strong = _scores(changes, pixels, reach) > MIN_RELATIVE_SCORE * strongest
        regions = cv2.connectedComponents(strong.astype(np.uint8))[1]
        near = slice(reach - round(HAND_RADIUS * side), reach + round(HAND_RADIUS * side) + 1)
        _erase(changes, pixels, np.isin(regions, regions[near, near]) & (regions > 0))

    whole, found, first_peak = changes.copy(), [], 0.0
    for _ in range(most):
        scores = np.stack([_scores(changes, each, reach) for each in later])
        anchor, y, x = np.unravel_index(scores.argmax(), scores.shape)
        if not (peak := scores[anchor, y, x]) > MIN_RELATIVE_SCORE * (first_peak := first_peak or peak):
            break
        offset = np.array([x, y], np.float64) - reach
        places = _matched(changes, later[anchor] + offset)
        found.append(Candidate(places, np.median(places - later[anchor], axis=0)))
        centres = np.stack([_blob_centre(*each) for each in zip(whole, places, strict=True)])
        if all(_scatter(centres - each.places) > MIN_TURNING * side for each in found):
            found.append(Candidate(centres, np.median(centres - later[anchor], axis=0)))
        _erase(changes, places, _disc(1.5 * PATCH_RADIUS * side))
    return found + _find_marker(differences, later, found)


def redundant_points(points: list[Candidate]) -> list[bool]:
    """Whether each point keeps a roughly fixed offset from another, as two points on one object do."""
    return [
        any(_scatter(each.places - other.places) < _scatter(each.places) / 2 for other in points if other is not each)
        for each in points
    ]


def steps_at_rest(frames: np.ndarray, place: np.ndarray) -> int:
    """How many of an episode's `frames` (steps, height, width, 3) pass before anything moves or covers an object."""
    radius = round(0.6 * PATCH_RADIUS * max(frames.shape[1:3]))
    patches = np.stack([_patch(frame, place, radius) for frame in frames])
    contrast = np.abs(patches[0] - patches[0].mean((0, 1))).mean()
    changed = np.abs(patches - patches[0]).mean((1, 2, 3)) > max(0.6 * contrast, 6)
    return int(changed.argmax()) if changed.any() else len(frames)


def _find_marker(differences: np.ndarray, anchors: np.ndarray, found: list[Candidate]) -> list[Candidate]:
    """Find one more object, such as a goal's marker, that is so small that any edge of a large one outscores it.

    Only small, isolated blobs are searched. A blob is accepted if it appears in nearly every episode, and its position
    follows the hand's path but no object already `found`. `anchors` (stages, episodes, 2) are the hands' pixels.
    """
    side = max(differences.shape[1:3])
    spots, reach = np.stack([_small_spots(each) for each in differences]), round(MAX_OFFSET * side)
    for each in found:
        _erase(spots, each.places, _disc(1.5 * PATCH_RADIUS * side))
    if not spots.any():
        return []
    spots = _blurred(spots)
    scores = np.stack([_scores(spots, each, reach) for each in anchors])
    stage, y, x = np.unravel_index(scores.argmax(), scores.shape)
    places = _matched(spots, anchors[stage] + (x - reach, y - reach))
    present = np.mean([_patch(*each, 0).any() for each in zip(spots, places, strict=True)])
    others = min((_scatter(places - each.places) for each in found), default=np.inf)
    explained = _scatter(places - anchors[stage]) < 0.5 * min(_scatter(places), others)
    return [Candidate(places, np.median(places - anchors[stage], axis=0))] if present >= 0.8 and explained else []


def _small_spots(difference: np.ndarray) -> np.ndarray:
    """Keep `difference` (height, width, 3) only where it is strong and in a blob no wider than an object's patch."""
    side, strong = max(difference.shape[:2]), np.abs(difference).max(-1) > 2 * SAME_LEVELS
    joined = cv2.dilate(strong.astype(np.uint8), _disc(FRAME_BLUR * side).astype(np.uint8))
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(joined)
    small = boxes[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1) <= 2 * PATCH_RADIUS * side
    return difference * (strong & small[labels])[..., None]


def _blurred(pictures: np.ndarray) -> np.ndarray:
    return np.stack([cv2.GaussianBlur(each, (0, 0), FRAME_BLUR * max(each.shape[:2])) for each in pictures])


def _disc(radius_px: float) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius_px) + 1,) * 2) > 0


def _scatter(gaps: np.ndarray) -> float:
    """The median distance of `gaps` (episodes, 2) from their median."""
    return float(np.median(np.linalg.norm(gaps - np.median(gaps, axis=0), axis=1)))


def _background(first_frames: np.ndarray, later_frames: np.ndarray) -> np.ndarray:
    """Estimate the scene without its objects, as float32 (height, width, 3).

    Where an object starts in most episodes, the median would show it. So each pixel has three candidates, the median, a
    dark and a bright value from the first frames, and takes the one that is most common in later frames.
    """
    ranks = (np.array([0.5, 0.1, 0.9]) * len(first_frames)).astype(int)
    order = first_frames.sum(-1, keepdims=True, dtype=np.int16).argsort(0)[ranks]
    choices = np.take_along_axis(first_frames, order, 0).astype(np.int16)
    support = np.stack([(np.abs(later_frames - each).max(-1) < SAME_LEVELS).mean(0) for each in choices])
    support[0] += 0.1
    return np.take_along_axis(choices, support.argmax(0)[None, ..., None], 0)[0].astype(np.float32)


def _patch(picture: np.ndarray, centre: np.ndarray, radius: int) -> np.ndarray:
    """Cut a float32 square around `centre`, which may lie between pixels. It is zero beyond the picture."""
    shift = np.array([[1, 0, radius - centre[0]], [0, 1, radius - centre[1]]])
    return cv2.warpAffine(picture, shift, (2 * radius + 1,) * 2).astype(np.float32, copy=False)


def _scores(changes: np.ndarray, pixels: np.ndarray, reach: int) -> np.ndarray:
    """Return a square map of the module docstring's score, for offsets up to `reach` from `pixels` (episodes, 2)."""
    total, squares = np.zeros((2, 2 * reach + 1, 2 * reach + 1, 3), np.float32)
    for change, pixel in zip(changes, pixels, strict=True):
        cv2.accumulate(patch := _patch(change, pixel, reach), total)
        cv2.accumulateSquare(patch, squares)
    score = (np.square(total) - squares).sum(-1) / (len(changes) * (len(changes) - 1))
    return cv2.GaussianBlur(score, (0, 0), SCORE_BLUR * max(changes.shape[1:3]))


def _erase(changes: np.ndarray, pixels: np.ndarray, mask: np.ndarray) -> None:
    """Set to zero what the square `mask` covers in each episode, when it is centred on that episode's pixel."""
    for change, (x, y) in zip(changes, pixels - len(mask) // 2, strict=True):
        covered = cv2.warpAffine(mask.astype(np.uint8), np.array([[1, 0, x], [0, 1, y]]), change.shape[1::-1])
        change[covered > 0] = 0


def _matched(changes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Move each of `places` (episodes, 2) to the subpixel peak of its episode's correlation with the mean patch."""
    side = max(changes.shape[1:3])
    radius, search = round(PATCH_RADIUS * side), max(1, round(SEARCH_RADIUS * side))
    window = cv2.createHanningWindow((2 * radius + 3,) * 2, cv2.CV_32F)[1:-1, 1:-1, None]
    for _ in range(MATCHING_ROUNDS):
        template = window * np.mean([_patch(*each, radius) for each in zip(changes, places, strict=True)], axis=0)
        moves = []
        for change, place in zip(changes, places, strict=True):
            correlation = cv2.matchTemplate(_patch(change, place, radius + search), template, cv2.TM_CCORR)
            moves.append(_centroid((correlation - 0.85 * correlation.max()).clip(min=0), default=search) - search)
        places = places + np.stack(moves)
    return places


def _blob_centre(change: np.ndarray, place: np.ndarray) -> np.ndarray:
    """The centre of the connected region around `place` that differs from the background."""
    strength = np.linalg.norm(change, axis=-1)
    x, y = np.rint(place).astype(int).clip(0, np.array(strength.shape[::-1]) - 1)
    labels = cv2.connectedComponents((strength > 0.5 * strength[y, x]).astype(np.uint8))[1]
    return _centroid((labels == labels[y, x]).astype(np.float32)) if labels[y, x] else place


def _centroid(weights: np.ndarray, default: float = 0) -> np.ndarray:
    moments = cv2.moments(weights)
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"] if moments["m00"] > 0 else np.full(2, default)
