"""Robots drawn at random: their profile is fitted from demonstrations, and a controller then drives them.

Each robot is a few parts in a random order. A part knows its own physics, which the profile never sees.
"""

from collections import Counter, deque
from contextlib import suppress

import numpy as np
from scipy.spatial.transform import Rotation as Turn

from diffusion_policy import Feature, Policy, Spec, UserError
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile

ROBOTS, EPISODES, STEPS = 500, 10, 64
MISLEADING = ("wrist.pos", "joint_vel", "delta_x", "forearm_twist", "ee.wx", "gripper_x", "torque", "base_linear")


def smooth(random, size, *, rests=False):
    """(steps, episodes, size): a curve through random points, from zero and back to it if it `rests`."""
    points = random.normal(size=(6, EPISODES, size))
    if rests:
        points[0], points[-1] = 0, points[-1] * (random.random() < 0.3)  # Some recordings are cut in mid-motion.
    along = np.linspace(0, 5, STEPS).clip(max=4.999)
    share = (along % 1)[:, None, None]
    share = share**2 * (3 - 2 * share)
    return points[along.astype(int)] * (1 - share) + points[along.astype(int) + 1] * share


def held_keys(random, values, size):
    """Each of `values` is held for a while, but for the first and the last steps, which take the first value."""
    keys = random.choice(values, (STEPS // 8, EPISODES, size)).repeat(8, 0).astype(float)
    keys[:2] = keys[-3:] = values[0]
    return keys


def wrap(angles, period, lowest):
    return (angles - lowest) % period + lowest


class Part:
    """`place` is its true configuration, (episodes, n). `commands` are the demonstrations, (steps, episodes, size)."""

    period, stop = None, "last"

    def start(self, episodes):
        self.place, self.speed = self.first_place[episodes].copy(), 0 * self.commands[0, episodes]
        self.queue = deque([self.keeping(episodes)] * self.delay)

    def keeping(self, episodes):
        """The command under which it stays at its first place."""
        return self.commands[0, episodes] * 0 + self.stop

    def step(self, command):
        self.queue.append(command)
        self.move(self.queue.popleft())

    def change(self, one, other):
        return np.abs(wrap(one - other, self.period, -self.period / 2) if self.period else one - other)


class Joints(Part):
    """Targets in some unit, which encoders in another may follow. Some wrap, and some leap as set-points do."""

    roles = ("position",)

    def __init__(self, random, size):
        manner = random.choice(["smooth", "wraps", "leaps", "from zero"], p=[0.55, 0.2, 0.1, 0.15])
        unit, self.delay, self.rate = random.choice([1, 57.3, 1000]), random.integers(4), random.uniform(0.3, 1)
        self.fastest, self.scale, self.offset = np.inf, 1, 0
        self.commands = unit * (random.normal(size=size) + random.uniform(0.05, 0.5, size) * smooth(random, size))
        if manner == "wraps":
            self.period = random.choice([2 * np.pi, 360, 4096])
            self.lowest = random.choice([0, -self.period / 2])
            turns = (
                random.choice([0.01, 0.1]) * smooth(random, size) if self.period < 999 else 0.1 * smooth(random, size)
            )
            self.commands = wrap(self.lowest + self.period * turns, self.period, self.lowest)
        elif manner == "leaps":
            self.commands = unit * random.uniform(-1, 1, (2, EPISODES, size)).repeat(STEPS // 2, 0)
            self.fastest = 0.06 * unit
        elif manner == "from zero":
            self.commands = (
                unit * random.uniform(-1, 1, (EPISODES, size)) * np.sin(np.linspace(0, 1.6, STEPS))[:, None, None] ** 2
            )
        if manner != "wraps" and random.random() < 0.3:
            self.scale, self.offset = random.choice([0.0175, -1, 57.3]), unit * random.choice([0, 0.3])
        self.first_place = self.commands[0] * (manner != "leaps")
        self.noise, self.names = random.choice([0, 1e-4]) * unit, [f"joint_{index}.pos" for index in range(size)]

    def keeping(self, episodes):
        return self.first_place[episodes]

    def move(self, target):
        gap = wrap(target - self.place, self.period, -self.period / 2) if self.period else target - self.place
        self.place = self.place + (self.rate * gap).clip(-self.fastest, self.fastest)

    def read(self, random):
        seen = self.scale * (self.place + self.offset + self.noise * random.normal(size=self.place.shape))
        return wrap(seen, self.period, self.lowest) if self.period else seen


class Axes(Part):
    """Steps or velocities, from a joystick or from keys. They are seen directly, through a linkage, or with speeds."""

    roles, stop = ("step", "velocity"), 0

    def __init__(self, random, size):
        keys = random.random() < 0.3
        commands = held_keys(random, [0, 1, -1], size) if keys else smooth(random, size, rests=True)
        self.commands, self.gain = random.choice([0.01, 1, 50]) * commands, random.choice([0.01, 0.05, 1, 20])
        self.delay, self.rate = random.integers(3), random.uniform(0.4, 1)
        self.first_place = random.normal(size=(EPISODES, size)) * self.gain * np.abs(self.commands).max()
        self.seen_as = random.choice(["place", "linkage", "speed too"], p=[0.7, 0.15, 0.15])
        self.linkage = np.linalg.qr(random.normal(size=(size, size)))[0]
        self.names = [f"delta_{index}" for index in range(size)]

    def move(self, command):
        self.speed = self.speed + self.rate * (command - self.speed)
        self.place = self.place + self.gain * self.speed

    def read(self, random):
        extra = [self.speed] * (self.seen_as == "speed too")
        return np.hstack([self.place @ self.linkage if self.seen_as == "linkage" else self.place, *extra])


class Base(Part):
    """A forward speed and a turning speed, with odometry, speedometers, both or neither."""

    roles, stop, names = ("step", "velocity"), 0, ("base_linear", "base_angular")

    def __init__(self, random):
        keys = random.random() < 0.5
        self.commands = [0.3, 0.5] * (held_keys(random, [0, 1], 2) if keys else smooth(random, 2, rests=True))
        self.delay, self.rate, self.first_place = random.integers(3), random.uniform(0.3, 1), np.zeros((EPISODES, 3))
        self.seen = [slice(0, 0), slice(0, 3), slice(3, 5), slice(0, 5)][random.integers(4)]

    def move(self, command):
        self.speed = self.speed + self.rate * (command - self.speed)
        (forward, turning), heading = self.speed.T, self.place[:, 2]
        self.place = self.place + 0.1 * np.stack([forward * np.cos(heading), forward * np.sin(heading), turning], 1)

    def read(self, random):
        return np.hstack([self.place, self.speed])[:, self.seen]


class Gripper(Part):
    """A switch, or close, stay and open. The fingers stop on an object of any width."""

    names = ("gripper",)

    def __init__(self, random):
        self.levels = [(0, 1), (-1, 1), (0, 255), (0.02, 0.08), (1, 0, 2)][random.integers(5)]
        self.three_way = len(self.levels) == 3
        self.roles, self.stop = (("step", "velocity"), 1) if self.three_way else (("gripper", "position"), "last")
        self.commands, self.delay = held_keys(random, self.levels, 1), random.integers(3)
        self.first_place, self.is_seen = np.full((EPISODES, 1), 0.5 * self.three_way), random.random() < 0.85
        self.object = random.uniform(random.choice([0.6, 1]), 1, (EPISODES, 1))

    def start(self, episodes):
        super().start(episodes)
        self.widest = self.object[episodes]

    def keeping(self, episodes):
        return self.commands[0, episodes]

    def move(self, command):
        wanted = (command - self.levels[0]) / (self.levels[-1] - self.levels[0]) - self.place
        self.place = (self.place + (0.02 * (command - 1) if self.three_way else wanted.clip(-0.3, 0.3))).clip(
            0, self.widest
        )

    def read(self, random):
        return 0.08 * self.place[:, : int(self.is_seen)]


class Wrist(Part):
    """An orientation near pointing down, where every form wraps or flips, or small turns of it."""

    delay, names = 1, None

    def __init__(self, random):
        forms = ["xyzw", "wxyz", "axis-angle", "6d"]
        self.form, self.seen_form = random.choice([*forms, "turns"]), random.choice(forms)
        self.seen_form = self.form if self.form != "turns" and random.random() < 0.6 else self.seen_form
        down = Turn.from_rotvec(np.pi * np.array([0.8, 0.6, 0]))
        path = Turn.from_rotvec(0.2 * smooth(random, 3).reshape(-1, 3)) * down
        self.first_place, self.roles = path[:EPISODES].as_matrix().reshape(-1, 9), ("position",)
        self.commands = self.written(path, self.form).reshape(STEPS, EPISODES, -1)
        if self.form == "turns":
            self.roles, self.stop, self.commands = ("step", "velocity"), 0, smooth(random, 3, rests=True)

    @staticmethod
    def written(turns, form):
        if form in ("xyzw", "wxyz"):
            return np.roll(turns.as_quat(canonical=True), form == "wxyz", 1)
        return turns.as_matrix().mT[:, :2].reshape(-1, 6) if form == "6d" else turns.as_rotvec()

    def turned(self, values):
        if self.form == "6d":
            axes = values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])
            return Turn.from_matrix(np.stack(axes, -1))
        return (
            Turn.from_rotvec(values)
            if values.shape[1] == 3
            else Turn.from_quat(np.roll(values, -(self.form == "wxyz"), 1))
        )

    def start(self, episodes):
        super().start(episodes)
        self.now = Turn.from_matrix(self.place.reshape(-1, 3, 3))

    def keeping(self, episodes):
        return self.commands[0, episodes]

    def move(self, command):
        self.now = Turn.from_rotvec(0.02 * command) * self.now if self.form == "turns" else self.turned(command)
        self.place = self.now.as_matrix().reshape(-1, 9)

    def read(self, random):
        return self.written(self.now, self.seen_form)

    def change(self, one, other):
        return (
            super().change(one, other)
            if self.form == "turns"
            else (self.turned(one) * self.turned(other).inv()).magnitude()[:, None]
        )


class Torque(Part):
    """It carries a link's weight, so no fixed value and no repeated one keeps the link still."""

    roles, delay, names, stop = (), 0, ("joint_torque",), None

    def __init__(self, random):
        self.path = random.uniform(-1, 1) + 0.4 * smooth(random, 1)
        push = np.gradient(np.gradient(self.path, axis=0), axis=0)
        self.commands = random.uniform(100, 800) * push + random.uniform(0, 20) * np.cos(self.path)

    def start(self, episodes):
        self.steps = iter(self.path[:, episodes])
        self.step(None)

    def step(self, command):
        self.place = next(self.steps, self.path[-1, :1])

    def read(self, random):
        return self.place


class Robot:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        arms = [
            (Joints if random.random() < 0.6 else Axes)(random, random.integers(2, 7))
            for _ in range(random.integers(1, 3))
        ]
        extras = [(Wrist, 0.25), (Gripper, 0.7), (Base, 0.3), (Torque, 0.05)]
        self.parts = arms + [kind(random) for kind, share in extras if random.random() < share]
        if random.random() < 0.5:
            random.shuffle(self.parts)
        self.starts = np.cumsum([0] + [part.commands.shape[2] for part in self.parts])
        self.actions = np.concatenate([part.commands for part in self.parts], 2).astype(np.float32)
        self.clutter = random.normal(size=(EPISODES, random.integers(3)))  # Such as where an object lies.
        self.reading_order = random.permutation(len(self.parts)) if random.random() < 0.5 else range(len(self.parts))
        self.start(slice(None))
        states = []
        for action in self.actions:
            states.append(self.read())
            self.step(action)
        self.spec = self.fitted(np.stack(states))

    def start(self, episodes):
        self.episodes = episodes
        for part in self.parts:
            part.start(episodes)

    def split(self, actions):
        return zip(self.parts, np.split(actions, self.starts[1:-1], -1), strict=True)

    def step(self, actions):
        for part, command in self.split(actions):
            part.step(command)

    def read(self):
        readings = [self.parts[index].read(self.random) for index in self.reading_order]
        return np.hstack([*readings, self.clutter[self.episodes]]).astype(np.float32)

    def fitted(self, states):
        size, naming = self.actions.shape[2], self.random.choice(["none", "true", "misleading"])
        names = [name for part, own in self.split(self.actions) for name in part.names or ["wrist"] * own.shape[2]]
        if naming == "misleading":
            names = [self.random.choice(MISLEADING) if self.random.random() < 0.25 else name for name in names]
        action = Feature("vector", (size,), None if naming == "none" else tuple(names))
        spec = Spec(observations={"state": Feature("vector", states.shape[2:])}, action=action, action_horizon=4)
        states, actions = (each.swapaxes(0, 1).reshape(EPISODES * STEPS, -1) for each in (states, self.actions))
        return fit_profile(spec, {"state": states}, actions, episode_spans(STEPS * np.arange(1, EPISODES + 1)))


class Careless(Policy):
    """Plans pieces of any demonstration, with noise, so that it leaps and leaves the range."""

    def __init__(self, robot):
        self.spec, self.robot = robot.spec, robot

    def predict(self, history, seed=None):
        random, actions = self.robot.random, self.robot.actions
        piece = actions[random.integers(STEPS - 4) :, random.integers(EPISODES)][None, :4]
        return piece + 0.3 * np.ptp(actions, axis=(0, 1)) * random.normal(size=piece.shape)


def assert_within_guards(robot, sent):
    """By the demonstrations' own numbers, and each part's own idea of a change."""
    for (part, recorded), (_, own) in zip(robot.split(robot.actions), robot.split(sent), strict=True):
        flat = [each.reshape(-1, own.shape[1]).astype(float) for each in (recorded[1:], recorded[:-1])]
        largest = part.change(*flat).max(0)
        assert (part.change(own[1:], own[:-1]) <= 2.001 * largest + 1e-6 * np.abs(own).max()).all()
        low, high = recorded.min((0, 1)), recorded.max((0, 1))
        if isinstance(part, Gripper) or part.period:
            ends = (low, high) if isinstance(part, Gripper) else (part.lowest - 1e-3, part.lowest + part.period + 1e-3)
            assert ((ends[0] <= own) & (own <= ends[1])).all()
        elif not isinstance(part, Wrist):
            margin = 0.2501 * (np.ptp(robot.actions, axis=(0, 1)).max() if "position" in part.roles else high - low)
            assert ((np.minimum(low - margin, own[0]) <= own) & (own <= np.maximum(high + margin, own[0]))).all()


def assert_holds_still(robot, controller, last):
    """A position goes no further than its last target, and every part comes to rest."""
    held = controller.act({"state": robot.read()[0]}, age_s=1.0)[None]
    assert controller.holding and (controller.act({"state": robot.read()[0]}, age_s=1.0) == held).all()
    for (part, command), (_, before) in zip(robot.split(held), robot.split(last[None]), strict=True):
        if part.stop != "last":
            assert (command == part.stop).all()
        elif getattr(part, "fastest", np.inf) < np.inf:  # A set-point is taken back to where the stage has got to.
            assert (np.abs(command - part.place) <= np.abs(before - part.place) + 0.3 * np.ptp(part.commands)).all()
        else:
            assert part.change(command, before).max() <= 1e-5 * max(np.abs(before).max(), 1)
    places = [part.place for part in robot.parts]
    for _ in range(40):
        before = [part.place for part in robot.parts]
        robot.step(held)
    for part, first, previous in zip(robot.parts, places, before, strict=True):
        assert (
            np.abs(part.place - previous).max() <= 1e-4 * np.abs(part.place - first).max() + 1e-6 * np.abs(first).max()
        )


def test_random_robots_are_never_misread_never_pass_a_guard_and_hold_still():
    tally = Counter()
    for seed in range(ROBOTS):
        robot = Robot(seed)
        parts = [part for part, own in robot.split(robot.actions) for _ in range(own.shape[2])]
        roles = robot.spec.action.roles
        assert all(role in (None, *part.roles) for role, part in zip(roles, parts, strict=True)), f"robot {seed}"
        tally.update(entries=len(roles), known=sum(map(bool, roles)))

        robot.start(slice(0, 1))
        policy, unknown = Careless(robot), [index for index, role in enumerate(roles) if role is None]
        options = {}
        if unknown:
            with suppress(UserError):
                policy.controller(on_late="hold")
                raise AssertionError(f"robot {seed} would hold on a guess")
            # The owner fills in only what the profile left open.
            told = [
                part.stop or 0 if own is None else own for own, part in zip(robot.spec.action.hold, parts, strict=True)
            ]
            options = {"hold_action": told}
        controller, sent = policy.controller(**options), []
        for _ in range(8):
            sent.append(controller.act({"state": robot.read()[0]}))
            robot.step(sent[-1][None])
        try:
            assert_within_guards(robot, np.array(sent))
            if not any(isinstance(part, Torque) for part in parts):
                assert_holds_still(robot, controller, sent[-1])
        except AssertionError as error:
            raise AssertionError(f"robot {seed}") from error
    assert tally["known"] >= 0.8 * tally["entries"]
