"""The benchmark suites with their tasks, budgets and published results, and the `Plan` of one bench on a suite."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.tasks.metaworld.names import TIER_OF, TIERS, TUNING

ALL, TIER_MEAN = "all", "mean of the tiers"


@dataclass(frozen=True)
class PublishedResult:
    name: str
    success_percent: dict[str, float]
    """Success in percent, for each task or group that the source reports."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    title: str
    tasks: tuple[str, ...]
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Named groups of tasks, each of which gets a mean of its own."""
    data: str
    """A template for each task's --data. {task} is the task's name, {task_} is that name with underscores for hyphens,
    and {file} is the path of the user's data."""
    required_data: str | None = None
    """A description of the data that the user must give, if the suite takes any."""
    env: str
    minutes: float
    threads: int
    episodes: int
    protocol: str
    published: tuple[PublishedResult, ...]
    their_protocol: str
    one_policy: bool = False
    """Whether one policy learns all tasks. Evaluation then cycles through them, also with reworded instructions."""

    def runs(self, tasks: Sequence[str]) -> Sequence[str]:
        """Return the folder names of the training runs for `tasks`: one for each task, or one shared by all."""
        return [ALL] if self.one_policy else tasks

    def dataset(self, task: str, file: Path | None) -> str:
        return self.data.format(task=task, task_=task.replace("-", "_"), file=file)

    def labels(self, task: str) -> list[str]:
        return [group for group, tasks in self.groups.items() if task in tasks and not group.startswith("not-")]

    def choose(self, words: Sequence[str]) -> tuple[str, ...]:
        """Expand names of tasks and groups into tasks, in the suite's order. No names at all means every task."""
        known = {ALL: self.tasks} | self.groups | {task: (task,) for task in self.tasks}
        for word in words:
            if word not in known:
                hints = get_close_matches(word, known) or [ALL, *self.groups, *self.tasks[:3]]
                raise SettingsError(f"{self.title} has no task or group {word!r}. Try {', '.join(hints)}.")
        chosen = {task for word in words or [ALL] for task in known[word]}
        return tuple(task for task in self.tasks if task in chosen)


# Ze et al. (2024), 3D Diffusion Policy. Each pair is the success in percent of (Diffusion Policy, DP3).
_DP3_PAPER = {
    ALL: (57.4, 73.2),
    "easy": (83.6, 90.9),
    "medium": (31.1, 61.6),
    "hard": (9.0, 31.7),
    "very-hard": (26.6, 49.0),
    "dial-turn": (63, 66),
    "handle-pull": (27, 53),
    "handle-pull-side": (23, 85),
    "lever-pull": (49, 79),
    "peg-unplug-side": (74, 75),
    "reach": (18, 24),
    "reach-wall": (59, 68),
    "basketball": (85, 98),
    "bin-picking": (15, 34),
    "box-close": (30, 42),
    "coffee-pull": (34, 87),
    "coffee-push": (67, 94),
    "hammer": (15, 76),
    "peg-insert-side": (34, 69),
    "push-wall": (20, 49),
    "soccer": (14, 18),
    "sweep": (18, 96),
    "sweep-into": (10, 15),
    "assembly": (15, 99),
    "hand-insert": (9, 14),
    "pick-out-of-hole": (0, 14),
    "pick-place": (0, 12),
    "push": (30, 51),
    "push-back": (0, 0),
    "disassemble": (43, 69),
    "pick-place-wall": (5, 35),
    "shelf-place": (11, 17),
    "stick-pull": (11, 27),
    "stick-push": (63, 97),
}
_METAWORLD_PROTOCOL = (
    "The v3 tasks. Ten scripted demonstrations a task. The policy sees {} and {}. "
    "An episode succeeds if any of its 200 steps does."
)
_RGB, _HAND = "one 128 x 128 RGB camera", "the positions of the hand and its two finger tips"
_METAWORLD = Suite(
    title="Meta-World",
    tasks=tuple(TIER_OF),
    groups={
        **{tier: tuple(tasks.split()) for tier, tasks in TIERS.items()},
        "not-easy": tuple(task for task, tier in TIER_OF.items() if tier != "easy"),
        "tuning": TUNING,
        "not-tuning": tuple(task for task in TIER_OF if task not in TUNING),
    },
    data="metaworld/{task}",
    env="metaworld/{task}",
    minutes=2,
    threads=1,
    episodes=50,
    protocol=_METAWORLD_PROTOCOL.format(_RGB, _HAND),
    published=tuple(
        PublishedResult(name, {key: pair[index] for key, pair in _DP3_PAPER.items()})
        for index, name in enumerate(["Diffusion Policy", "DP3"])
    ),
    their_protocol=(
        "From Ze et al. (2024), 3D Diffusion Policy, who ran the v2 tasks on a GPU. The figures for all tasks are our "
        "means of their tiers, weighted by size. Each of theirs is "
        "the mean of a run's best five evaluations of 20 episodes, which is higher than its last weights "
        "would score. Both systems are given the hand's position. Diffusion Policy sees RGB; DP3 sees a point cloud, "
        "cropped to the workspace. Their script failed on push-back. Of the easy tasks, only the lowest are listed."
    ),
)

_SQUARE_PROTOCOL = (
    "robosuite 1.5.2 and the demonstrations of the given file. The policy sees the pose of the hand, the gripper, "
    "and {}. An episode succeeds if any of its 400 steps does."
)


def _square_results(best: float, last: float, rnn_best: float, rnn_last: float) -> tuple[PublishedResult, ...]:
    return (
        PublishedResult("Diffusion Policy, best checkpoint", {"square": best}),
        PublishedResult("Diffusion Policy, last ten", {"square": last}),
        PublishedResult("BC-RNN, best checkpoint", {"square": rnn_best}),
        PublishedResult("BC-RNN, last ten", {"square": rnn_last}),
    )


_SQUARE = Suite(
    title="Square from state",
    tasks=("square",),
    data="{file}",
    required_data="robomimic's file of Square demonstrations",
    env="robomimic/{task}",
    minutes=5,
    threads=1,
    episodes=200,
    protocol=_SQUARE_PROTOCOL.format("the pose of the nut"),
    published=_square_results(100, 93, 95, 73),
    their_protocol=(
        "From Chi et al. (2023), Diffusion Policy, on the 200 proficient-human demonstrations in an earlier "
        "robosuite. They trained for about 12 GPU-hours, with actions converted to absolute goals, and give the best "
        "checkpoint and the mean of the last ten."
    ),
)


def _metaworld_variant(suffix: str, title: str, sensor: str, state: str = _HAND) -> Suite:
    name, protocol = f"metaworld-{suffix}/{{task}}", _METAWORLD_PROTOCOL.format(sensor, state)
    return replace(_METAWORLD, title=f"Meta-World {title}", data=name, env=name, protocol=protocol)


_MT50 = replace(
    _metaworld_variant("mt50", "MT50", _RGB),
    minutes=60,
    threads=2,
    episodes=10,
    one_policy=True,
    protocol=(
        "One policy for the fifty v3 tasks, from 50 scripted demonstrations of each. It sees one 128 x 128 RGB "
        f"camera at (0.75, 0.075, 0.7), {_HAND}, and an instruction. An episode succeeds if any of its 500 steps "
        "does. A model wrote the instructions and their rewordings."
    ),
    published=tuple(
        PublishedResult(name, {TIER_MEAN: percent})
        for name, percent in [("Diffusion Policy", 10.5), ("SmolVLA, 0.45B", 57.3), ("Evo-1", 80.6)]
    ),
    their_protocol=(
        "As quoted by later papers, for models trained on GPUs, two of them from pretrained vision-language models. "
        "Their demonstrations and their instructions are not ours."
    ),
)

SUITES = {
    "metaworld": _METAWORLD,
    "metaworld-joints": _metaworld_variant(
        "joints", "from joint angles", _RGB, "the seven joint angles and the grip's width"
    ),
    "metaworld-depth": _metaworld_variant("depth", "from depth", "one 128 x 128 depth camera"),
    "metaworld-points": _metaworld_variant(
        "points", "from point clouds", "1,024 coloured points from one camera, in one crop for all tasks,"
    ),
    "metaworld-mt50": _MT50,
    "robomimic": _SQUARE,
    "robomimic-cameras": replace(
        _SQUARE,
        title="Square from two cameras",
        data="drawn:{file}",
        minutes=20,
        threads=2,
        protocol=_SQUARE_PROTOCOL.format("two 84 x 84 cameras, drawn without shadows from the file's states"),
        published=_square_results(98, 92, 82, 59),
    ),
    "aloha": Suite(
        title="ALOHA's cube transfer",
        tasks=("transfer-cube",),
        data="aloha/{task}",
        env="aloha/{task}",
        minutes=20,
        threads=2,
        episodes=100,
        protocol=(
            "Fifty demonstrations by our own script. The policy sees the 14 joints and one 240 x 320 camera from "
            "above. An episode succeeds if, within 400 steps, the left gripper touches the cube while it is off the "
            "table."
        ),
        published=(PublishedResult("ACT", {"transfer-cube": 86}),),
        their_protocol=(
            "From Zhao et al. (2023), ACT, trained on a GPU with 50 demonstrations by their own script, which moves "
            "differently from ours, and with 480 x 640 frames."
        ),
    ),
    "aloha-human": Suite(
        title="ALOHA from human demonstrations",
        tasks=("transfer-cube", "insertion"),
        data="replayed:{file}/aloha_sim_{task_}_human",
        required_data="the folder that holds LeRobot's aloha_sim_transfer_cube_human and aloha_sim_insertion_human, "
        "or `lerobot` for those on the Hugging Face Hub",
        env="aloha-human/{task}",
        minutes=5,
        threads=1,
        episodes=200,
        protocol=(
            "The fifty demonstrations of each task that people recorded with leader arms (Zhao et al., 2023), played "
            "again to draw their frames. Those that then fail are left out. The policy sees the 14 joints and one "
            "240 x 320 camera from above. A transfer succeeds if, within 400 steps, the left gripper touches the cube "
            "while it is off the table, and an insertion if the peg touches the pin within 500."
        ),
        published=(PublishedResult("LeRobot's ACT", {"transfer-cube": 83.0, "insertion": 20.6}),),
        their_protocol=(
            "From LeRobot's model cards, trained on a GPU with all 50 demonstrations and their 480 x 640 frames with "
            "shadows. An earlier card gives 87.6 for the transfer."
        ),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that all results of a bench share. A resumed bench must have the same ones."""

    suite: str
    minutes: float
    threads: int
    episodes: int
    first_seed: int = REPORTING_SEEDS.start
    seed: int = 0
    device: str = "cpu"
    """The device on which every policy is trained and scored."""
    config: dict[str, Any] = field(default_factory=dict)
    """Further settings for `train`."""
    data_digest: str | None = None
    """A hash of the actions in the user's data, if the suite needs any."""
    practice_minutes: float | None = None
    """How long each policy practises after it has been scored."""
    version: str = field(default_factory=lambda: version("diffusion-policy"))

    @property
    def episodes_a_run(self) -> int:
        suite = SUITES[self.suite]
        return self.episodes * (len(suite.tasks) if suite.one_policy else 1)

    def data(self, task: str, file: Path | None) -> str:
        return SUITES[self.suite].dataset(task, file)

    def env(self, task: str) -> str:
        return SUITES[self.suite].env.format(task=task)

    def require_same(self, stored: "Plan", folder: Path) -> None:
        now, then = msgspec.to_builtins(self), msgspec.to_builtins(stored)
        for name in now:
            if now[name] != then[name]:
                raise SettingsError(
                    f"The bench in {folder} began with {name} {then[name]}, and this command has {now[name]}. Figures "
                    "of different settings are never mixed. Repeat its settings, or choose another --out."
                )
