"""Fitting the robot profile: first the rotations, then each action entry's answer and role, and last the bounds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from diffusion_policy.datasets.identity import segments_within
from diffusion_policy.datasets.profile.answers import Answer, Matching, Model, ValueTraits, among_neighbours, role_of
from diffusion_policy.datasets.profile.responses import (
    FEWEST_ROWS,
    NO_TURN,
    Pairs,
    RotationResponse,
    Steps,
    Windows,
    possible_forms,
    rotation_responses,
)
from diffusion_policy.datasets.profile.rotations import continuous, find_rotations, with_interval
from diffusion_policy.datasets.profile.statements import ACTION, Statements
from diffusion_policy.runtime.names import Hint, hint, hints
from diffusion_policy.runtime.rotations import distance, from_quaternion, quaternion, turn
from diffusion_policy.spec import QUATERNIONS, Feature, Response, Role, Rotation, Spec

OUTLIER_FRACTION, OUTLIER_RANGES = 0.002, 10
"""An action value is an outlier if it lies more than OUTLIER_RANGES times the usual range outside that range. The usual
range leaves out OUTLIER_FRACTION of the steps at each extreme."""
MODELS: dict[Role | None, Model] = {"position": "position", "gripper": "position", "step": "step", "velocity": "step"}
Features = dict[str, Feature]
"""The observed vectors and the action, by name."""


def fit_profile(
    spec: Spec,
    vectors: Mapping[str, np.ndarray],
    actions: np.ndarray,
    segments: np.ndarray,
    statements: Iterable[str] = (),
    *,
    trained: bool = False,
) -> Spec:
    """Return `spec` with the profile that is fitted to the rows in `segments`, (count, 2) of start and stop.

    Args:
        vectors: Each recorded vector, (steps, size). A vector that the spec does not observe still counts as evidence.
        actions: (steps, action size).
        statements: Words such as `action[0:3]=step`, which overrule the data.
        trained: Whether `spec` belongs to a trained network. Its earlier profile then still counts, and a rotation that
            the network did not learn as a rotation is treated as one only by the controller's safety guards.
    """
    stated, recorded = Statements.read(statements, spec), Steps.within(actions, vectors, segments)
    steps = _without_outliers(recorded)
    known = {name: spec.observations.get(name, Feature("vector", each.shape[1:])) for name, each in vectors.items()}
    known[ACTION] = spec.action
    features = {name: _with_rotations(name, feature, steps, stated) for name, feature in known.items()}
    fixed = {(name, each.start) for name, own in stated.rotations.items() for each in own}
    fixed |= {(name, each.start) for name, feature in known.items() for each in feature.rotations}

    windows, turns = Windows(steps), []
    if len(windows.rows) >= FEWEST_ROWS:
        turns = rotation_responses(features[ACTION], {name: features[name] for name in vectors}, steps, windows, fixed)
    features = _with_fitted_forms(features, turns, fixed, steps)
    action = _with_roles(features, steps, windows, turns, stated, spec.control_hz)
    observed = tuple(each if each and each.feature in spec.observations else None for each in action.responses or ())
    features[ACTION] = replace(action, responses=observed)
    if trained:
        features = {name: _as_trained(feature, known[name]) for name, feature in features.items()}
        features[ACTION] = _with_earlier(features[ACTION], spec.action, stated)
    observations = {
        name: features.get(name, own) if own.kind == "vector" else own for name, own in spec.observations.items()
    }
    fitted = replace(spec, action=features[ACTION], observations=observations)
    return stated.over_bounds(with_bounds(fitted, recorded, spec if trained else None))


def with_bounds(spec: Spec, steps: Steps, earlier: Spec | None = None) -> Spec:
    """Add each entry's range and the action's largest change per step to `spec`, widened to cover `earlier`'s."""
    observations = {
        name: _with_range(spec.observations[name], steps.vectors[name], earlier.observations[name] if earlier else None)
        for name in spec.vectors
    }
    steps = _without_outliers(steps)
    actions, before = continuous(spec.action, steps.actions, steps.spans), earlier.action if earlier else None
    rows = np.flatnonzero(steps.remaining)
    change = distance(spec.action, actions[rows + 1], actions[rows]).max(0, initial=0)
    change = np.maximum(change, (before and before.change) or 0)
    action = replace(_with_range(spec.action, actions, before), change=tuple(change.tolist()))
    return replace(spec, action=action, observations=spec.observations | observations)


def no_wider(spec: Spec, earlier: Spec) -> Spec:
    """Keep the action's range and largest change within those of `earlier`, where that spec has them."""
    now, before = spec.action, earlier.action
    low, high, change = (
        tuple(map(pick, getattr(now, name), getattr(before, name) or getattr(now, name)))
        for name, pick in [("low", max), ("high", min), ("change", min)]
    )
    return replace(spec, action=replace(now, low=low, high=high, change=change))


def _without_outliers(steps: Steps) -> Steps:
    """Drop the rows with outlying actions, which would widen the bounds. Extremes that recur in many segments stay."""
    actions = steps.actions
    ordered, beyond = np.sort(actions, axis=0), int(np.ceil(OUTLIER_FRACTION * (len(actions) - 1)))
    low, high = ordered[beyond], ordered[-1 - beyond]
    reach = np.where(high > low, OUTLIER_RANGES * (high - low), np.inf)
    far = (actions < low - reach) | (actions > high + reach)
    rare = np.logical_or.reduceat(far, steps.spans[:, 0]).sum(0) <= max(1, (len(steps.spans) - 1) / 4)
    outliers = far[:, rare].any(1)
    return Steps.within(actions, steps.vectors, segments_within(steps.spans, ~outliers)) if outliers.any() else steps


def _with_range(feature: Feature, values: np.ndarray, before: Feature | None) -> Feature:
    low, high = values.min(0), values.max(0)
    if before and before.low and before.high:
        low, high = np.minimum(low, before.low), np.maximum(high, before.high)
    return replace(feature, low=tuple(low.tolist()), high=tuple(high.tolist()))


def _values(name: str, steps: Steps) -> np.ndarray:
    return steps.actions if name == ACTION else steps.vectors[name]


def _with_rotations(name: str, feature: Feature, steps: Steps, stated: Statements) -> Feature:
    values, said = _values(name, steps), stated.rotations.get(name, [])
    named = replace(feature, rotations=tuple(with_interval(each, values) for each in said))
    kept = [each for each in feature.rotations if not any(map(named.rotation_at, range(values.shape[1])[each.entries]))]
    feature = replace(feature, rotations=(*kept, *named.rotations))
    return replace(feature, rotations=find_rotations(feature, values, steps.spans, stated.plain.get(name, set())))


def _with_fitted_forms(
    features: Features, turns: list[RotationResponse], fixed: set[tuple[str, int]], steps: Steps
) -> Features:
    """Set each rotation's representation to the best-fitting one. All quaternions are assumed to share one order."""
    found_forms = {(each.response.feature, each.observed.start): each.observed for each in turns}
    for each in turns:  # A small rotation step of three numbers never wraps, so it is not marked as a rotation.
        if each.role == "position" or features[ACTION].rotation_at(each.action.start):
            found_forms[ACTION, each.action.start] = with_interval(each.action, steps.actions)
    found_orders = {each.kind for each in found_forms.values() if each.kind in QUATERNIONS}

    def forms(name: str, feature: Feature) -> tuple[Rotation, ...]:
        own = {each.start: each for each in feature.rotations}
        for start, each in own.items() if len(found_orders) == 1 else ():
            if each.kind in QUATERNIONS and (name, start) not in fixed and not feature.names:
                own[start] = replace(each, kind=min(found_orders))
        own |= {
            start: each for (owner, start), each in found_forms.items() if owner == name and (name, start) not in fixed
        }
        return tuple(own[start] for start in sorted(own))

    return {name: replace(feature, rotations=forms(name, feature)) for name, feature in features.items()}


def _with_roles(
    features: Features,
    steps: Steps,
    windows: Windows,
    turns: list[RotationResponse],
    stated: Statements,
    control_hz: float | None,
) -> Feature:
    """Return the action's feature with the role, the response, the rest value and the levels of each entry."""
    action, entries = features[ACTION], range(steps.actions.shape[1])
    sent = continuous(action, steps.actions, steps.spans)
    traits = [ValueTraits.of(np.ascontiguousarray(column), steps.spans) for column in sent.T]
    turning = {index: Answer(each.role, each.response) for each in turns for index in entries[each.action.entries]}
    answers = dict(turning)
    if steps.vectors and len(windows.rows) >= FEWEST_ROWS:
        columns = [(name, index) for name, values in steps.vectors.items() for index in range(values.shape[1])]
        seen = [continuous(features[name], values, steps.spans) for name, values in steps.vectors.items()]
        rests = np.array([[0.0] * len(entries), [each.middle for each in traits]])
        counts = np.array([len(each.levels) if each.levels else np.inf for each in traits])
        wanted = [MODELS.get(stated.of_action(index).get("role")) for index in entries]
        matching = Matching(Pairs(windows, sent, np.hstack(seen), rests), columns, counts, wanted)
        spatial = [(each := features[name].rotation_at(index)) and each.kind != "angle" for name, index in columns]
        answers |= matching.answers([index for index in entries if index not in turning], np.array(spatial, bool))

    named, roles = hints(action.names, len(entries)), []
    traits, firm = among_neighbours([answers.get(index) for index in entries], traits, named)
    for index in entries:
        answer = answers.get(index)
        answer_named = _answer_hint(answer.response, features) if answer and answer.response else None
        neighbours = [firm[at] for at in (index - 1, index + 1) if at in entries]
        role = role_of(answer, traits[index], named[index], answer_named, neighbours)
        if role == "step" and answer and _per_second(answer.response, control_hz) and named[index] != "step":
            role = "velocity"
        roles.append("position" if role == "gripper" and action.rotation_at(index) else role)
    rest = [answers[index].rest if MODELS.get(role) == "step" else None for index, role in enumerate(roles)]
    for each in action.rotations:
        if each.kind != "angle":
            role = _rotation_role(each, steps.actions[:, each.entries], roles[each.entries], turns)
            roles[each.entries] = [role] * len(entries[each.entries])
    return _as_stated(action, stated, roles, rest, answers, traits)


def _rotation_role(
    rotation: Rotation, values: np.ndarray, own: list[Role | None], turns: list[RotationResponse]
) -> Role | None:
    """Decide the one role that all entries of a 3-D rotation share. `own` are the roles that they got separately."""
    if fitted := [each.role for each in turns if each.action.start == rotation.start]:
        return fitted[0]
    sample = values[:: 1 + len(values) // 1000]
    angles = [np.linalg.norm(turn(quaternion(sample, each), NO_TURN), axis=1) for each in possible_forms(rotation)]
    if np.median(angles, axis=1).min() > 1:  # A median angle over 1 radian is too large for a step command.
        return "position"
    found = {MODELS[role] for role in own if role}
    return found.pop() if len(found) == 1 else None


def _as_stated(
    action: Feature,
    stated: Statements,
    fitted: list[Role | None],
    rest: list[float | None],
    answers: Mapping[int, Answer],
    traits: list[ValueTraits],
) -> Feature:
    """Return `action` with the fitted roles, responses, rest values and levels, overruled by the user's statements."""
    roles, responses, levels = [], [], []
    for index, own in enumerate(traits):
        facts, answer = stated.of_action(index), answers.get(index)
        role = facts.get("role", fitted[index])
        agrees = answer is not None and answer.model == MODELS.get(role)
        roles.append(role)
        responses.append(stated.response(index, answer.response if answer and agrees else None))
        levels.append(facts.get("levels", own.levels))
        # An entry that is zero throughout never moved the robot, whatever it commands.
        idle = role is None and own.levels == (0,) and "role" not in facts
        rest[index] = facts.get("rest", (rest[index] or 0.0) if MODELS.get(role) == "step" or idle else None)
    for each in action.rotations:
        if each.kind != "angle" and MODELS.get(roles[each.start]) == "step":
            rest[each.entries] = from_quaternion(NO_TURN, each).tolist()
    return replace(action, roles=tuple(roles), responses=tuple(responses), rest=tuple(rest), levels=tuple(levels))


def _answer_hint(response: Response, features: Features) -> Hint | None:
    feature = features[response.feature]
    own = None if response.index is None else hints(feature.names, feature.shape[0])[response.index]
    return own or hint(response.feature)


def _per_second(response: Response | None, control_hz: float | None) -> bool:
    """Whether the action is a velocity in units per second: its response's scale is about 1 / `control_hz`."""
    return bool(response and control_hz and control_hz > 2 and abs(response.scale * control_hz - 1) < 0.15)


def _as_trained(feature: Feature, known: Feature) -> Feature:
    """Keep the rotations that the network learnt, and mark any new ones as not learnt."""
    learnt = replace(known, rotations=tuple(each for each in known.rotations if each.learnt))
    others = [
        each for each in feature.rotations if not any(map(learnt.rotation_at, range(each.start, each.entries.stop)))
    ]
    rotations = [*learnt.rotations, *(replace(each, learnt=False) for each in others)]
    return replace(feature, rotations=tuple(sorted(rotations, key=lambda each: each.start)))


def _with_earlier(action: Feature, earlier: Feature, stated: Statements) -> Feature:
    """Merge in the `earlier` profile: it fills roles that the new data leaves unknown. Conflicts become unknown."""
    size, fields = action.shape[0], ("roles", "responses", "rest", "levels")
    new, old = ({key: list(getattr(each, key) or [None] * size) for key in fields} for each in (action, earlier))
    for index in range(size):
        role, before = new["roles"][index], old["roles"][index]
        if before and "role" not in stated.of_action(index) and MODELS.get(role) != MODELS[before]:
            for key in fields[:-1]:
                new[key][index] = None if role else old[key][index]
        if (levels := new["levels"][index]) and earlier.levels and "levels" not in stated.of_action(index):
            new["levels"][index] = old["levels"][index] and tuple(sorted({*levels, *old["levels"][index]}))
    return replace(action, **{key: tuple(values) for key, values in new.items()})  # type: ignore[arg-type]
