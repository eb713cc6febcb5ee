"""From an entry's answer, its own values and its name, to its role.

A wrong role makes a robot that should hold still run away or fly to zero, so in doubt there is none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from diffusion_policy.datasets.profile.answers import EXACT, Answer
from diffusion_policy.datasets.statistics import CONSTANT_RANGE
from diffusion_policy.runtime.names import GRIPPER_TOPS, Hint
from diffusion_policy.spec import Role

MOST_LEVELS = 5
ZERO = 0.02
"""A value within this share of its entry's range of zero counts as zero."""


@dataclass(frozen=True)
class Habits:
    """What the values of one action entry show by themselves."""

    levels: tuple[float, ...] | None
    switches: bool
    """Whether it is nearly always at either end of its range, or has a range that is usual for a gripper."""
    one_sided: bool
    """Whether it stays on one side of zero."""
    starts_at_zero: bool
    ends_at_zero: bool
    ends_steady: bool
    middle: float
    """The value inside its range that it holds most often, or zero if it holds none."""

    @classmethod
    def of(cls, column: np.ndarray, spans: np.ndarray) -> "Habits":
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
        """A speed is zero while the robot is at rest: after its work, and before it even if the recording is cut."""
        return self.ends_at_zero or (self.starts_at_zero and (self.levels is not None or not self.ends_steady))


def among_neighbours(
    answers: Sequence[Answer | None], habits: Sequence[Habits], named: Sequence[Hint | None]
) -> tuple[list[Habits], list[bool]]:
    """Each entry's habits with the doubts that its neighbours cast, and whether it is beyond doubt part of an arm.

    A base has two or three speeds in a row, which all start at zero and which speedometers show in the same units. If
    its recordings end in a steady cruise, nothing else tells them from joints.
    """
    models, habits = [each and each.model for each in answers], list(habits)
    from_zero = [model == "position" and own.starts_at_zero for model, own in zip(models, habits, strict=True)]
    for starts_at_zero, group in groupby(range(len(habits)), from_zero.__getitem__):
        run = list(group)
        responses = [answer.response for at in run if (answer := answers[at]) and named[at] is None]
        like_base = len(run) in (2, 3) and sum(
            bool(each and each.scale == 1 and each.fit > EXACT) for each in responses
        ) == len(run)
        doubted = {at for at in run if starts_at_zero and (like_base or habits[at].may_be_speed)}
        for at in run:
            if doubted & {at - 1, at, at + 1}:
                habits[at] = replace(habits[at], ends_steady=False)
    firm = [
        model == "position" and not own.may_be_speed and name in (None, "position", "gripper")
        for model, own, name in zip(models, habits, named, strict=True)
    ]
    if models[-4:-1] == ["step"] * 3:  # A hand's steps, and then its gripper.
        firm[-2] = True
    return habits, firm


def role_of(
    answer: Answer | None, habits: Habits, named: Hint | None, answer_named: Hint | None, neighbours: Sequence[bool]
) -> Role | None:
    """`named` is what the entry's name says, and `answer_named` what the name of its answer does.

    `neighbours` says of each entry next to it whether that is beyond doubt part of an arm.
    """
    if named == "force":
        return None
    if answer is None:
        # A third level may mean "stay", and a gripper that is commanded by its speed takes many.
        if not habits.levels or len(habits.levels) > 2:
            return None
        # A speed would be zero at some time, so a switch between two signs that ends an arm's entries is no speed.
        ends_arm = not named and list(neighbours) == [True] and habits.levels[0] < 0 < habits.levels[-1]
        return "gripper" if named == "gripper" or ends_arm else None
    if answer.model == "step":
        return None if named == "position" else "velocity" if named == "velocity" or answer.measured else "step"
    # Something follows the entry. That is where the robot is, or else how fast it goes.
    at_rest = habits.starts_at_zero and habits.ends_at_zero
    if {named, answer_named} & {"velocity", "step", "force"}:
        return "velocity" if at_rest and named == answer_named == "velocity" else None
    if named == "gripper" or habits.levels in [(0, top) for top in GRIPPER_TOPS]:
        return "gripper"
    if habits.may_be_speed:
        # A base's speeds come in a row, and a lone axis moves both ways. So a lone entry that keeps to one side of
        # zero is a joint whose home is there, and so is one that is zero at only one end of its episodes.
        lone, inside = all(neighbours) and any(neighbours), sum(neighbours) == 2
        cleared = named == "position" if at_rest else inside or not habits.starts_at_zero
        if not (lone and (cleared or habits.one_sided)):
            return None
    return "gripper" if habits.switches and named != "position" else "position"
