"""Fitting the robot's profile (what each action dimension commands), and the frame in which actions are predicted."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from diffusion_policy.actions.codecs import GripperFrameConfig, OffsetsConfig
from diffusion_policy.datasets.checks.findings import check_layout
from diffusion_policy.datasets.columns import umi_grippers
from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.datasets.layout import Layout, without_corrected_steps
from diffusion_policy.datasets.profile.fit import fit_profile, with_bounds
from diffusion_policy.datasets.profile.responses import Steps
from diffusion_policy.datasets.profile.statements import Statements, profile_remarks, profile_table, role_statements
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError, printable
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.runtime.holding import CLOSE_FIT
from diffusion_policy.runtime.selection import select
from diffusion_policy.spec import Response, Rotation, Spec
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


def with_profile(
    spec: Spec,
    source: EpisodeSource,
    layout: Layout,
    task: Task | None,
    statements: Iterable[str],
    *,
    trained: bool = False,
) -> Spec:
    """Fit the robot's profile to the demonstrated steps. The user's `statements` overrule the task's.

    `trained` says that the spec is that of a policy which is being fine-tuned.
    """
    spans = episode_spans(source.episode_ends)
    inliers = np.isin(np.arange(source.steps), check_layout(source, layout).inlier_rows())
    segments = segments_within(spans, inliers & without_corrected_steps(source))
    vectors = {name: layout.observations[name].read(source) for name in spec.vectors} or _unobserved(source, layout)
    statements = [*role_statements(task.action_roles if task else (), spec.action_size), *statements]
    actions = layout.action.read(source)
    spec = fit_profile(spec, vectors, actions, segments if len(segments) else spans, statements, trained=trained)
    if spec.action_low and spec.action_high and spec.leaves(spec.action_low, spec.action_high):
        log.info("The demonstrations leave the environment's box of actions, so nothing is clipped to it.")
        return replace(spec, action_low=None, action_high=None)
    return spec


def _unobserved(source: EpisodeSource, layout: Layout) -> dict[str, np.ndarray]:
    """Return the dataset's vector columns for a camera-only policy. The profile needs them to interpret the actions."""
    used = source.bookkeeping | {*source.action_keys, *(part.key for part in layout.action.selection.parts)}
    keys = [key for key, column in source.columns.items() if column.kind == "vector" and key not in used]
    stored = {key: source.read_stored(key, 0, source.steps).reshape(source.steps, -1) for key in keys}
    return {key: values.astype(np.float32) for key, values in stored.items() if np.abs(values).max() < 1e19}


def with_trained_bounds(
    config: PolicyConfig,
    parent: PolicyConfig | None,
    vectors: Mapping[str, np.ndarray],
    actions: np.ndarray,
    segments: np.ndarray,
    statements: Iterable[str],
) -> Spec:
    """Fit the spec's bounds to the training `segments` alone, and log the profile.

    This comes after the rest of the profile, because the actions' roles decide which steps are idle and left out.
    """
    spec = with_bounds(config.spec, Steps.within(actions, vectors, segments), parent.spec if parent else None)
    spec = Statements.read(statements, spec).over_bounds(in_any_world(spec, config.codecs))
    log.info("The robot's profile:\n%s", "\n".join(f"  {printable(line)}" for line in profile_table(spec)))
    for remark in profile_remarks(spec):
        log.warning("%s", printable(remark))
    return spec


def named_offsets(text: str | None, spec: Spec) -> OffsetsConfig | None:
    """The offsets codec that `--relative-to TEXT` asks for."""
    if text is None:
        return None
    selection = select(text, {name: spec.observations[name].shape for name in spec.vectors}, "The policy")
    if len(selection.parts) > 1 or selection.shape[0] > spec.action_size:
        raise SettingsError(f"--relative-to must be one observation or slice, of at most {spec.action_size} numbers.")
    start = selection.parts[0].entries.start or 0
    return OffsetsConfig(feature=selection.parts[0].key, start=start, stop=start + selection.shape[0])


def gripper_frame(spec: Spec) -> tuple[Spec, GripperFrameConfig | None]:
    """The gripper-frame codec and a spec with its rotations, if the action is each UMI gripper's pose and width."""
    grippers = umi_grippers({name: spec.observations[name].shape for name in spec.vectors})
    if not grippers or spec.action_size not in (6 * len(grippers), 7 * len(grippers)):
        return spec, None
    starts = range(0, spec.action_size, spec.action_size // len(grippers))
    for start, (position, _, _) in zip(starts, grippers, strict=True):
        if sum(_followed_by(spec, start + axis) == (position, axis) for axis in range(3)) < 2:
            return spec, None  # The actions are deltas or velocities, not poses.
    rotations = tuple(Rotation(start + 3, "axis-angle") for start in starts)
    if not all(
        each in rotations or (each.kind, each.start % starts.step // 3) == ("angle", 1)
        for each in spec.action.rotations
    ):
        return spec, None
    log.info("These are UMI's poses, so the policy works in the gripper's frame (--no-relative-actions turns it off).")
    turns = (Rotation(0, "axis-angle"),)
    observed = {name: replace(spec.observations[name], rotations=turns) for _, name, _ in grippers}
    roles, responses = list(spec.action.roles or ()), list(spec.action.responses or ())
    for start, (_, name, _) in zip(starts, grippers, strict=True):
        roles[start : start + 6] = ["position"] * 6
        responses[start + 3 : start + 6] = [Response(name, 0, frame="world")] * 3
    action = replace(spec.action, rotations=rotations, roles=tuple(roles), responses=tuple(responses), rest=None)
    features = tuple(name for gripper in grippers for name in gripper[:2])
    config = GripperFrameConfig(features=features, starts=tuple(start + 3 * n for n, start in enumerate(starts)))
    return replace(spec, action=action, observations=spec.observations | observed), config


def in_any_world(spec: Spec, codecs: Iterable[object]) -> Spec:
    """Drop the poses' bounds if the policy works in a gripper's frame, where the world's origin and axes are free."""
    frame = next((codec for codec in codecs if isinstance(codec, GripperFrameConfig)), None)
    if frame is None or spec.action.change is None:
        return spec
    change = list(spec.action.change)
    for rotation in spec.action.rotations:  # A rotation comes right after its position's three dimensions.
        position = slice(rotation.start - 3, rotation.start)
        change[position] = [max(change[position])] * 3
    poses = {name: replace(spec.observations[name], low=None, high=None) for name in frame.features}
    action = replace(spec.action, low=None, high=None, change=tuple(change))
    return replace(spec, action=action, observations=spec.observations | poses)


def tracked_offsets(spec: Spec, *, gaps: bool = False) -> OffsetsConfig | None:
    """Return the offsets codec for the observed vector whose leading dimensions track the most of the action's, or
    None.

    The vector must track all dimensions but a gripper, or at least three. With `gaps`, a vector of the action's size
    that tracks most dimensions may skip untracked ones, instead of stopping at the first.
    """
    size, levels, candidates = spec.action_size, spec.action.levels or [None] * spec.action_size, []
    for name in spec.vectors:
        known = spec.observations[name].shape[0]
        followed = [_followed_by(spec, index) == (name, index) for index in range(min(size, known))]
        # A 3-D rotation is never an offset, and a constant needs none, so neither ends the span of tracked dimensions.
        neutral = [bool(spec.action.rotation_at(index)) or len(levels[index] or ()) == 1 for index in range(size)]
        usable = np.logical_or(followed, neutral[: len(followed)])
        run = np.flatnonzero(usable if gaps and known == size and usable.sum() > size / 2 else usable.cumprod())
        entries = [index for index in run.tolist() if followed[index]]
        if entries and usable[: entries[-1] + 1].sum() + sum(neutral[entries[-1] + 1 :]) >= min(3, size - 1):
            candidates.append((-len(entries), name, entries))
    if not candidates:
        return None
    _, name, entries = min(candidates)
    stop = entries[-1] + 1
    log.info(
        "The action tracks %s[0:%d], so the policy predicts offsets (--no-relative-actions turns it off).", name, stop
    )
    return OffsetsConfig(feature=name, start=0, stop=stop, skipped=tuple(sorted(set(range(stop)) - set(entries))))


def _followed_by(spec: Spec, index: int) -> tuple[str, int] | None:
    """Return the (observation, dimension) that action dimension `index` can be an offset from, or None."""
    role, response = (each[index] if each else None for each in (spec.action.roles, spec.action.responses))
    if not isinstance(response, Response) or response.index is None or response.frame or response.scale != 1:
        return None
    own, seen = spec.action.rotation_at(index), spec.observations[response.feature].rotation_at(response.index)
    close = role == "position" or (role == "gripper" and response.fit > CLOSE_FIT)
    # An observed angle that wraps would make the offset of a plain number jump.
    return (response.feature, response.index) if close and (own or not seen) else None
