"""Matching each entry of the action to its answer, the observed entry that responds to it, and deciding its role.

Matching goes by the fitted response models alone. The surest matches are made first, and each observed entry answers
at most one entry of the action. The role then follows from the answer, the entry's own values and its name. A wrong
role makes a robot that should hold still run away or fly to zero, so an entry that is in doubt gets no role.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from diffusion_policy.datasets.profile.responses import Pairs
from diffusion_policy.datasets.statistics import CONSTANT_RANGE
from diffusion_policy.runtime.names import GRIPPER_TOPS, Hint
from diffusion_policy.spec import Response, Role

EXACT, SURE, GOOD, FAIR, WEAK = 0.97, 0.9, 0.8, 0.5, 0.2
"""Thresholds on a model's fit, the fraction of variance explained. A FAIR match also needs equal units or motion in
both directions, and a WEAK match needs neighbouring entries that are matched in the same order."""
MOST_TOGETHER = 32
MOST_LEVELS = 5
ZERO = 0.02
"""A value counts as zero if it lies within this fraction of its entry's range from zero."""
Model = Literal["position", "step"]


@dataclass(frozen=True)
class Answer:
    model: Model
    response: Response | None
    rest: float = 0.0
    measured: bool = False
    """Whether an observed entry also measures the command itself, as a measured velocity does a velocity command."""


class _Slot(NamedTuple):
    """The observed entry expected to answer an action entry, given the order of the entries matched so far."""

    model: Model
    place: int
    between: bool = False
    """Whether the matched action entries that predict this slot lie on both sides of the action entry."""
    whole: bool = False
    """Whether the observed vector has exactly one entry for each entry of the action."""


class Matching:
    def __init__(
        self, pairs: Pairs, columns: Sequence[tuple[str, int]], counts: np.ndarray, wanted: Sequence[Model | None]
    ) -> None:
        """Prepare to match. `columns` lists each observed entry's (feature, index); a `place` is an index into it.

        `counts` is each action entry's number of distinct values (inf if many), and `wanted` its user-stated model.
        """
        self._pairs, self._columns, self._counts, self._wanted = pairs, columns, counts, wanted
        self._places = {column: place for place, column in enumerate(columns)}
        self._answers: dict[int, Answer] = {}
        self._matched: dict[int, int] = {}
        """The action entry that each observed entry answers, by the observed entry's place."""
        low, high = pairs.actions.min(0), pairs.actions.max(0)
        self._usual_range = np.median(high - low)
        self._one_way = np.minimum(-low, high) < 0.05 * (high - low)
        # The fraction of the step model's residual that the position model explains.
        left = 1 - pairs.step.fit.clip(0, 1) + 1e-3
        self._beyond_step = 1 - (1 - pairs.position.fit + 1e-3) / left
        self._same_units = (1 - (1 - pairs.same_units.fit + 1e-3) / left > FAIR) & (pairs.position.fit > FAIR)
        self._same_units &= np.abs(pairs.position.scale - 1.1) < 0.5
        for entry, place in np.argwhere(self._same_units & (pairs.position.fit < SURE) & (pairs.changes_agree < FAIR)):
            self._same_units[entry, place] = _often_equal(pairs.actions[:, entry], pairs.observed[:, place])

    def answers(self, entries: Sequence[int], turning: np.ndarray) -> dict[int, Answer]:
        """Match the action's `entries` to observed entries. The mask `turning` bars 3-D rotations from step matches."""
        position, step, settled = self._pairs.position, self._pairs.step, self._pairs.settled.fit.clip(max=1)
        varies = np.isin(np.arange(len(self._counts)), entries) & (self._counts > 1)
        may_follow, may_drive = (
            (varies & [each in (None, model) for each in self._wanted])[:, None] for model in ("position", "step")
        )
        # A step command computed from the state fits the position model too, but only a true position target leads.
        later = (position.lag > 0.5) | ((position.scale > 0) & (position.fit > 0.9999))
        scaled = may_follow & later & (self._pairs.changes_agree > FAIR)
        follows = (may_follow & (self._same_units | (settled > EXACT))) | (scaled & (self._beyond_step > EXACT))
        self._match_best(follows, np.log(1.0001 - np.maximum(position.fit, settled)) - 2 * self._same_units, "position")

        # A target that decays to zero is in proportion to its own change too, with a negative sign.
        drives = may_drive & ~follows & ~turning & ((step.scale > 0) | (self._pairs.same_units.fit < step.fit - FAIR))
        drives[:, list(self._matched)] = False
        rivals = (step.fit * (drives & (step.scale > 0))).max(1, initial=0)
        doubted = self._rematch_speeds(drives & (step.scale > 0), rivals, ~follows.any(0))
        # Distant targets and forces also correlate with the motion, but another model then explains them better.
        rivalled = ((self._beyond_step > WEAK) & (position.scale > 0)) | (self._pairs.force > step.fit / 2)
        stated = np.array([each == "step" for each in self._wanted])[:, None]
        drives &= (step.fit > SURE) | (
            (step.fit > FAIR) & (step.scale > 0) & (stated | ~(self._one_way[:, None] | rivalled))
        )
        self._match_best(drives, np.log(1.03 - step.fit), "step")

        for entry in entries:
            self._match_by_slot(entry)
        # Fingers stop on whatever they grasp, so they follow a switch only roughly.
        switches = may_follow & later & ((self._counts == 2) & (rivals < FAIR))[:, None]
        self._match_best(switches & (self._beyond_step > GOOD), np.log(1.0001 - position.fit), "position")
        self._match_jointly([entry for entry in entries if entry not in self._answers and self._counts[entry] > 1])
        doubted |= self._out_of_place()
        return {entry: answer for entry, answer in self._answers.items() if entry not in doubted}

    def _out_of_place(self) -> set[int]:
        """Find weakly fitted position entries in an action of mostly steps, since an arm has one control mode.

        The last entry is exempt, because it may be a gripper.
        """
        models = [each.model for each in self._answers.values()]
        return {
            entry
            for entry, each in self._answers.items()
            if models.count("step") > models.count("position") and each.model == "position" and not self._wanted[entry]
            if each.response and each.response.fit < GOOD and entry < len(self._counts) - 1
        }

    def _match_best(self, allowed: np.ndarray, costs: np.ndarray, model: Model) -> None:
        """Match the `allowed` pairs greedily, cheapest first. Both arrays are (action entries, observed entries)."""
        entries, places = np.nonzero(allowed)
        # Entries that move alike are told apart by their order.
        reordered = np.array([self._columns[place][1] for place in places.tolist()]) != entries
        for at in np.argsort(costs[entries, places] + 0.5 * reordered, kind="stable"):
            if (entry := int(entries[at])) not in self._answers and (place := int(places[at])) not in self._matched:
                self._answer(entry, place, model)

    def _answer(self, entry: int, place: int, model: Model, *, measured: bool = False) -> None:
        pairs, self._matched[place] = self._pairs, entry
        fits = pairs.step if model == "step" else pairs.position
        if model == "position" and fits.fit[entry, place] < EXACT < pairs.settled.fit[entry, place]:
            fits = pairs.settled
        fit, scale, offset, lag = (float(each[entry, place]) for each in vars(fits).values())
        sent, seen, rest = pairs.actions[:, entry], pairs.observed[:, place], 0.0
        if model == "step":
            rest, offset, rows = offset, 0.0, pairs.windows.last_rows
            scale = pairs.windows.steady_gain(sent[:, None] - rest, (seen[rows + 1] - seen[rows])[:, None], scale)
        else:
            scale, offset, lag = self._with_plain_units(entry, place, fit, scale, offset, lag)
        response = Response(*self._columns[place], scale or 1.0, offset, lag, min(max(fit, 0), 1))
        self._answers[entry] = Answer(model, response, rest, measured)

    def _with_plain_units(
        self, entry: int, place: int, fit: float, scale: float, offset: float, lag: float
    ) -> tuple[float, float, float]:
        """Give a position's scale, offset and lag, preferring a scale of one and no offset unless they fit badly."""
        pairs, pair = self._pairs, (entry, place)
        sent, left = pairs.actions[:, entry], (1 - pairs.same_units.fit[pair]) / (1 - fit + 1e-5)
        if left < 1.1:  # In steady motion an offset can stand in for the lag.
            return 1.0, 0.0, float(pairs.same_units.lag[pair])
        if fit <= SURE:
            plain = self._same_units[pair] or _often_equal(sent, pairs.observed[:, place])
            return (1.0, 0.0, lag) if plain else (scale, offset, lag)
        # Static friction distorts the slope of a joint that hardly moved, so its scale may be further from 1.
        if left < 3 or abs(scale - 1) < 0.1 * np.clip(self._usual_range / np.ptp(sent), 1, 5):
            return 1.0, offset + (scale - 1) * float(pairs.sent[:, entry].mean()), lag
        return scale, offset, lag

    def _rematch_speeds(self, drives: np.ndarray, rivals: np.ndarray, free: np.ndarray) -> set[int]:
        """Rematch as velocities the entries that fit as positions only because the robot also measures its velocity.

        An entry is a velocity if it predicts the change of an observed entry that tracks no target (the mask `free`).
        Returns the action entries that remain ambiguous.
        """
        pairs, doubted = self._pairs, set()
        for entry in [entry for entry in self._answers if self._wanted[entry] is None]:
            fits = pairs.step.fit[entry] * drives[entry] * free
            place = next(place for place, other in self._matched.items() if other == entry)
            if fits.max() > SURE:
                self._answer(entry, int(fits.argmax()), "step", measured=bool(self._same_units[entry, place]))
            elif rivals[entry] > FAIR or (pairs.planar_speed[entry] * free[1:] * free[:-1]).max(initial=0) > SURE:
                doubted.add(entry)
        return doubted

    def _slots(self, entry: int) -> list[_Slot]:
        groups: dict[tuple[Model, str, int], list[int]] = {}
        for other, answer in self._answers.items():
            if answer.response and answer.response.index is not None:
                key = answer.model, answer.response.feature, answer.response.index - other
                groups.setdefault(key, []).append(other)
        slots, size = [], len(self._counts)
        for (model, name, shift), others in sorted(groups.items(), key=lambda group: -len(group[1])):
            if len(others) + bool(self._wanted[entry]) > 1 and (name, entry + shift) in self._places:
                whole = shift == 0 and (name, size - 1) in self._places and (name, size) not in self._places
                slots.append(_Slot(model, self._places[name, entry + shift], min(others) < entry < max(others), whole))
        if wanted := self._wanted[entry]:
            fits = (self._pairs.step if wanted == "step" else self._pairs.position).fit[entry].copy()
            fits[list(self._matched)] = 0
            slots += [_Slot(wanted, int(fits.argmax()))] * bool(fits.max() > FAIR)
        return slots

    def _match_by_slot(self, entry: int) -> None:
        """Match an entry by the order of its neighbours' answers, since a blocked or barely moved joint fits badly."""
        for slot in [] if entry in self._answers else self._slots(entry):
            if entry in self._answers or slot.place in self._matched or self._wanted[entry] not in (None, slot.model):
                continue
            others = [place for place, other in self._matched.items() if self._answers[other].model == slot.model]
            widest_range = np.ptp(self._pairs.observed[:, others], axis=0).max(initial=0)
            if self._counts[entry] == 1:
                self._match_constant(entry, slot, widest_range)
            elif self._wanted[entry] or self._agrees(entry, slot, widest_range):
                self._answer(entry, slot.place, slot.model)

    def _agrees(self, entry: int, slot: _Slot, widest_range: float) -> bool:
        """Whether the data supports matching the action's `entry` to the observed entry in `slot`.

        `widest_range` is the largest range among the observed entries that are already matched by the same model.
        """
        pairs, pair = self._pairs, (entry, slot.place)
        sent, seen = pairs.actions[:, entry], pairs.observed[:, slot.place]
        if pairs.force[pair] > max(pairs.step.fit[pair], pairs.position.fit[pair]) / 2:
            return False
        if slot.model == "step":
            drives = pairs.step.fit[pair] > WEAK and pairs.step.scale[pair] > 0
            return bool(drives and (self._counts[entry] > 2 or slot.between) and self._beyond_step[pair] < FAIR)
        if self._beyond_step[pair] < pairs.step.fit[pair] > WEAK:
            return False
        rises = pairs.position.fit[pair] > WEAK and pairs.position.scale[pair] > 0
        never_zero = np.abs(sent).min() > 0.05 * np.ptp(sent)
        near = np.abs(sent - seen).mean() < 0.05 * widest_range or _often_equal(sent, seen)
        signed_switch = self._counts[entry] == 2 and sent.min() < 0 < sent.max()
        return bool(((near or slot.between) and (rises or never_zero)) or (slot.whole and signed_switch))

    def _match_constant(self, entry: int, slot: _Slot, widest_range: float) -> None:
        """Match a constant action entry, if the observed entry in its slot stands still too."""
        value, seen = self._pairs.actions[0, entry], self._pairs.observed[:, [slot.place]]
        if np.median(np.abs(self._pairs.windows.change(seen))) > 1e-3 * widest_range:
            return
        # A constant zero is taken for a position only if the entries on both sides of it are positions.
        if np.abs(seen - value).mean() < 0.05 * widest_range and (value or (slot.between and slot.model == "position")):
            self._answers[entry] = Answer("position", Response(*self._columns[slot.place]))
        elif not value or (slot.model == "position" and (slot.between or slot.whole)):
            self._answers[entry] = Answer(slot.model, None)

    def _match_jointly(self, entries: list[int]) -> None:
        """Match action entries to a whole observed vector, as all joint angles respond to an end-effector command."""
        answers = {place: self._answers[entry] for place, entry in self._matched.items()}
        explained = [
            place
            for place, each in answers.items()
            if each.model == "position" or (each.response and each.response.fit > SURE)
        ]
        for name in dict.fromkeys(name for name, _ in self._columns) if entries else ():
            columns = np.setdiff1d([at for at, column in enumerate(self._columns) if column[0] == name], explained)
            if not 1 < len(columns) <= min(MOST_TOGETHER, len(self._pairs.sent) / 20):
                continue
            steps, positions, changes = self._pairs.together(columns)
            for entry in [entry for entry in entries if entry not in self._answers]:
                wanted, switches = self._wanted[entry], self._counts[entry] == 2
                least = max(SURE if self._one_way[entry] else FAIR, self._pairs.force[entry].max())
                if wanted != "position" and not switches and steps[entry] > least:
                    self._answers[entry] = Answer("step", Response(name, None, fit=float(steps[entry])))
            # Step commands computed from the state fit the position model too, and an arm has one control mode.
            stepped = any(each.model == "step" for each in self._answers.values())
            for entry in [entry for entry in entries if entry not in self._answers and self._wanted[entry] != "step"]:
                smooth = positions[entry] > EXACT and changes[entry] > FAIR and not stepped
                if steps[entry] < WEAK and (positions[entry] > SURE if self._counts[entry] == 2 else smooth):
                    self._answers[entry] = Answer("position", Response(name, None, fit=float(positions[entry])))


def _often_equal(sent: np.ndarray, seen: np.ndarray) -> bool:
    """Whether command and observation are often equal, at varied values, as free fingers are to their target."""
    close = np.abs(sent - seen) < 0.1 * np.ptp(sent)
    return bool(close.mean() > 0.25 and sent[close].std() > 0.5 * sent.std())


@dataclass(frozen=True)
class ValueTraits:
    """Statistics of one action entry's recorded values, used with its answer and its name to decide its role."""

    levels: tuple[float, ...] | None
    switches: bool
    """Whether the entry is nearly always at either end of its range, or has a range that is usual for a gripper."""
    one_sided: bool
    """Whether the entry stays on one side of zero."""
    starts_at_zero: bool
    ends_at_zero: bool
    ends_steady: bool
    middle: float
    """The most frequent value strictly inside the entry's range, or zero if none is frequent."""

    @classmethod
    def of(cls, column: np.ndarray, spans: np.ndarray) -> "ValueTraits":
        values, counts = np.unique(column[:: 1 + len(column) // 5000], return_counts=True)
        if len(values) <= MOST_LEVELS:
            values, counts = np.unique(column, return_counts=True)
        low, high = float(column.min()), float(column.max())
        constant = high - low < CONSTANT_RANGE * max(1, abs(high))
        # A short recording has few values whatever it holds, so levels must repeat.
        few = len(values) <= min(MOST_LEVELS, len(column) / 4)
        little, lasts = ZERO * (high - low), spans[:, 1] - 1
        ends = [float((np.abs(column - end) <= 0.2 * (high - low)).mean()) for end in (low, high)]
        inner = counts[1:-1]
        return cls(
            levels=(low,) if constant else tuple(values.tolist()) if few else None,
            switches=not constant and ((sum(ends) > 0.95 and min(ends) > 0.05) or (low == 0 and high in GRIPPER_TOPS)),
            one_sided=min(-low, high) < little,
            starts_at_zero=bool(np.median(np.abs(column[spans[:, 0]])) < little),
            ends_at_zero=bool(np.median(np.abs(column[lasts])) < little),
            ends_steady=bool(np.median(np.abs(column[lasts] - column[np.maximum(lasts - 3, spans[:, 0])])) < little),
            middle=float(values[1 + inner.argmax()]) if inner.max(initial=0) > 0.05 * counts.sum() else 0.0,
        )

    @property
    def may_be_speed(self) -> bool:
        """Whether the entry may be a velocity: it is zero where episodes end or, if they are cut off, start."""
        return self.ends_at_zero or (self.starts_at_zero and (self.levels is not None or not self.ends_steady))


def among_neighbours(
    answers: Sequence[Answer | None], traits: Sequence[ValueTraits], named: Sequence[Hint | None]
) -> tuple[list[ValueTraits], list[bool]]:
    """Revise each action entry's traits by its neighbours'. Returns them, and whether each is surely part of an arm.

    A mobile base has two or three adjacent velocity commands that start at zero and are measured in the same units. If
    its episodes end at a constant speed, only this pattern distinguishes those commands from joint positions.
    """
    models, traits = [each and each.model for each in answers], list(traits)
    from_zero = [model == "position" and own.starts_at_zero for model, own in zip(models, traits, strict=True)]
    for starts_at_zero, group in groupby(range(len(traits)), from_zero.__getitem__):
        run = list(group)
        responses = [answer.response for at in run if (answer := answers[at]) and named[at] is None]
        exact = sum(bool(each and each.scale == 1 and each.fit > EXACT) for each in responses)
        like_base = len(run) in (2, 3) and exact == len(run)
        doubted = {at for at in run if starts_at_zero and (like_base or traits[at].may_be_speed)}
        for at in run:
            if doubted & {at - 1, at, at + 1}:
                traits[at] = replace(traits[at], ends_steady=False)
    firm = [
        model == "position" and not own.may_be_speed and name in (None, "position", "gripper")
        for model, own, name in zip(models, traits, named, strict=True)
    ]
    if models[-4:-1] == ["step"] * 3:  # End-effector steps, followed by the gripper.
        firm[-2] = True
    return traits, firm


def role_of(
    answer: Answer | None,
    traits: ValueTraits,
    named: Hint | None,
    answer_named: Hint | None,
    neighbours: Sequence[bool],
) -> Role | None:
    """Decide an action entry's role. `named` and `answer_named` are the hints in its name and in its answer's name.

    `neighbours` says of each adjacent entry whether it is beyond doubt part of an arm.
    """
    if named == "force":
        return None
    if answer is None:
        # A third level may mean "stay", and a gripper that is commanded by its speed takes many.
        if not traits.levels or len(traits.levels) > 2:
            return None
        # A speed would be zero at some time, so a switch between two signs that ends an arm's entries is no speed.
        ends_arm = not named and list(neighbours) == [True] and traits.levels[0] < 0 < traits.levels[-1]
        return "gripper" if named == "gripper" or ends_arm else None
    if answer.model == "step":
        return None if named == "position" else "velocity" if named == "velocity" or answer.measured else "step"
    # An observed entry follows this one, so it is either the robot's position or its measured speed.
    at_rest = traits.starts_at_zero and traits.ends_at_zero
    if {named, answer_named} & {"velocity", "step", "force"}:
        return "velocity" if at_rest and named == answer_named == "velocity" else None
    if named == "gripper" or traits.levels in [(0, top) for top in GRIPPER_TOPS]:
        return "gripper"
    if traits.may_be_speed:
        # A base's speeds come in a row, and a lone axis moves both ways. So a lone entry that keeps to one side of
        # zero is a joint whose home is there, and so is one that is zero at only one end of its episodes.
        lone, inside = all(neighbours) and any(neighbours), sum(neighbours) == 2
        cleared = named == "position" if at_rest else inside or not traits.starts_at_zero
        if not (lone and (cleared or traits.one_sided)):
            return None
    return "gripper" if traits.switches and named != "position" else "position"
