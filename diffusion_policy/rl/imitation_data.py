"""The data of self-imitation and distillation: windows cut from practice episodes, and the policy's demonstrations."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.encoders.hand.camera import HandCamera
from diffusion_policy.errors import CheckpointError, DataError
from diffusion_policy.evaluation.rollout import Episode, Rollout, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.augmentation import ACTIONS, Transform, path_key
from diffusion_policy.models.augmentation.state import Displacement
from diffusion_policy.models.checkpoint import RUN_CHECKPOINT
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.network import PolicyNetwork, proposer_of
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.experience import Columns, Experience, GuardedSimulator, Weights, load_arrays
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.runtime.predictor import Seed, episode_seed
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.catalogue import layout_for_policy
from diffusion_policy.tasks.simulator import Step
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.frames import SHRINKERS
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.setup import fitted_displacement, open_datasets

log = logging.getLogger(__name__)

WINDOWS_WITH_FRAMES, WINDOWS_WITHOUT = 24, 48
"""The target number of training windows per episode. Fewer have frames, as rendering costs several physics steps."""


def window_stride(spec: Spec, episode_steps: float, *, frames: bool) -> int:
    """Return the steps between windows: if near enough, a multiple of `action_horizon`, to reuse rendered frames."""
    stride = episode_steps / (WINDOWS_WITH_FRAMES if frames else WINDOWS_WITHOUT)
    if frames and spec.action_horizon <= 1.5 * stride:
        return spec.action_horizon * max(1, round(stride / spec.action_horizon))
    return max(1, round(stride))


class EpisodeRecorder:
    """Wraps a simulator and records its episodes: vectors at every step, frames only where windows need them."""

    def __init__(self, simulator: GuardedSimulator, spec: Spec) -> None:
        self._simulator, self._spec = simulator, spec
        self.stride, self.frames_kept, self.player_sees = 1, 0, True
        """The steps between windows, the frames in each window, and whether the playing policy reads frames."""
        self._steps: list[tuple[np.ndarray, Arrays]] = []
        self._now: tuple[Arrays, bool] | None = None
        """The latest observation, and whether its frames were freshly rendered."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._steps, self._now = [], None
        self._simulator.reset(seeds)

    def observe(self, rows: np.ndarray) -> Arrays:
        return self._look(rows, draw=self.player_sees)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        return self._look(rows, draw=False)

    def _keeps_frames(self) -> bool:
        return -len(self._steps) % self.stride < self.frames_kept

    def _look(self, rows: np.ndarray, *, draw: bool) -> Arrays:
        draw = draw or self._keeps_frames() or not self._steps
        if self._now is None or (draw and not self._now[1]):
            observe = self._simulator.observe if draw else self._simulator.observe_without_drawing
            self._now = observe(rows), draw
        return self._now[0]

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        seen, dropped = self._look(rows, draw=False), () if self._keeps_frames() else self._spec.sensors
        self._steps.append((rows, {name: values for name, values in seen.items() if name not in dropped}))
        self._now = None
        return self._simulator.step(rows, actions)

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._simulator.snapshot(rows)

    def close(self) -> None:
        self._simulator.close()

    def windows(self, row: int, rollout: Rollout, paths: Sequence[str]) -> Columns:
        steps = [
            {name: values[np.searchsorted(rows, row)] for name, values in seen.items()}
            for rows, seen in self._steps[: rollout.episode.length]
        ]
        return cut_windows(self._spec, steps, rollout.actions, self.stride, self.frames_kept, paths)


def cut_windows(
    spec: Spec, steps: list[Arrays], actions: np.ndarray, stride: int, frames: int, paths: Sequence[str]
) -> Columns:
    """Cut an episode into windows, one every `stride` steps, of which only the latest `frames` steps have frames.

    Observations are (windows, obs_horizon, ...). The actions, and the future values of the vectors named in `paths`,
    are (windows, pred_horizon, size).
    """
    latest = np.arange(0, len(steps), stride)[:, None]
    window = (latest + np.arange(spec.pred_horizon) - spec.executed.start).clip(0, len(steps) - 1)
    history, columns = window[:, : spec.obs_horizon], {ACTIONS: actions[window]}
    for name in steps[0]:
        if name in spec.sensors:  # Steps older than the last `frames` repeat the oldest frame that was kept.
            drawn = np.maximum(history, latest - frames + 1)
            columns[name] = np.array([[steps[step][name] for step in each] for each in drawn.tolist()])
        else:
            values = np.array([each[name] for each in steps], None if name in spec.of_kind("text") else np.float32)
            columns |= {name: values[history]} | ({path_key(name): values[window]} if name in paths else {})
    return columns


def joined(episodes: Sequence[Columns]) -> tuple[Columns, np.ndarray]:
    """Concatenate the episodes' columns, and also return each episode's number of rows."""
    columns = {name: np.concatenate([each[name] for each in episodes]) for name in next(iter(episodes), ())}
    return columns, np.array([len(each[ACTIONS]) for each in episodes], np.int64)


def successes_only(played: Iterator[tuple[Episode, Columns]]) -> list[tuple[Episode, Columns | None]]:
    return [(episode, windows if episode.success else None) for episode, windows in played]


LARGEST_SHIFT = 0.6
"""The largest standard deviation of self-imitation's exploration noise, in the denoiser's units."""
TIMED_SUCCESSES, STEP_LIMIT_FACTOR = 8, 1.5
"""Once 8 episodes have succeeded, the step limit is 1.5 times the 75th percentile of the successes' lengths."""
_SHIFT = "practice/chunk_shift"


class ImitatingActor:
    """An actor that plays with exploration noise, and returns the training windows of its successes."""

    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: PracticeSettings,
        index: int,
        seed_key: tuple[int, ...],
        observed: Spec | None = None,
    ) -> None:
        """`observed` is the spec to record: the policy's own by default, or with extra vectors for a teacher."""
        self.policy = TorchPolicy(network).untraced()
        self.task, self._count, self._index = task, settings.round_episodes, index
        observed = observed or self.policy.spec
        self._recorder = EpisodeRecorder(GuardedSimulator(task, observed, ends_at_success=True), observed)
        self.random = np.random.default_rng([settings.seed, index, *seed_key])
        self._success_steps: dict[bool, deque[int]] = defaultdict(lambda: deque(maxlen=64))
        """The lengths of recent successes, keyed by True for the policy's episodes and False for a teacher's."""

    def play(self, weights: Weights) -> Experience:
        load_arrays(self.policy.network, weights.arrays)
        played = self.episodes(self.policy, self._count, frames=True, largest_shift=LARGEST_SHIFT)
        return self.experience(successes_only(played), weights)

    def episodes(
        self, player: TorchPolicy, count: int, *, frames: bool, largest_shift: float = 0
    ) -> Iterator[tuple[Episode, Columns]]:
        """Let `player` play `count` new seeds, and yield each episode with its windows, with frames if `frames`.

        Each episode draws the standard deviation of its exploration noise uniformly from 0 to `largest_shift`.
        """
        task, recorder, config = self.task, self._recorder, self.policy.config
        lengths = self._success_steps[player is self.policy]
        # A policy with several tasks gets no such limit, since the quick tasks would set it for all.
        limit = task.max_steps
        if len(lengths) >= TIMED_SUCCESSES and not config.spec.instructions:
            limit = min(math.ceil(STEP_LIMIT_FACTOR * np.quantile(lengths, 0.75)), limit)
        typical_steps = float(np.median(lengths or [*config.trained_on.values()] or [task.max_steps]))
        recorder.frames_kept = frames * max((each.latest for each in config.frames.values()), default=0)
        recorder.stride = window_stride(config.spec, typical_steps, frames=bool(recorder.frames_kept))
        recorder.player_sees = bool(player.spec.sensors)
        seeds = self.random.choice(RECORDING_SEEDS.stop, count, replace=False).tolist()
        acting = _ShiftingPolicy(player, seeds, largest_shift, self.random) if largest_shift else player
        paths = [name for codec in config.codecs for name in codec.paths()]
        for number, rollout in enumerate(roll_out(acting, recorder, seeds, limit, task.most_side_by_side)):
            windows = recorder.windows(number % task.most_side_by_side, rollout, paths)
            lengths += [rollout.episode.length] * bool(rollout.episode.success)
            yield rollout.episode, windows | self._as_read(windows) if frames else windows

    def _as_read(self, windows: Columns) -> Columns:
        """The observations as the policy's encoders take them, with frames resized."""
        spec = self.policy.spec
        tensors = self.policy.tensors({name: windows[name] for name in spec.observations})
        columns = {name: values.numpy() for name, values in tensors.items()}
        for name, (latest, size) in self.policy.config.frames.items():
            shrunk = SHRINKERS[spec.observations[name].kind](np.concatenate(columns[name]), size)
            columns[name] = shrunk.reshape(-1, latest, *shrunk.shape[1:])
        return columns

    def experience(self, played: list[tuple[Episode, Columns | None]], weights: Weights) -> Experience:
        """Pack (episode, windows) pairs into an `Experience`. Windows of None mean nothing to learn from."""
        columns, _ = joined([windows for _, windows in played if windows])
        lengths = np.array([len(windows[ACTIONS]) if windows else 0 for _, windows in played])
        episodes = [episode for episode, _ in played]
        succeeded = np.array([bool(episode.success) for episode in episodes])
        return Experience(columns, lengths, succeeded, episodes, weights.version, actor=self._index)

    def close(self) -> None:
        self._recorder.close()


class _ShiftingPolicy(Policy):
    """Replaces the policy in the rollout loop, and adds to each chunk a random shift that grows along it."""

    def __init__(
        self, policy: TorchPolicy, seeds: list[int], largest_shift: float, random: np.random.Generator
    ) -> None:
        self.spec, self.about, self._policy, self._random = policy.spec, policy.about, policy, random
        self._spreads = dict(zip(seeds, random.uniform(0, largest_shift, len(seeds)), strict=True))
        steps = torch.arange(self.spec.pred_horizon, device=policy.device) - self.spec.executed.start + 1
        self._ramp = (steps / self.spec.action_horizon).clamp(0, 1)[:, None]
        roles = self.spec.action.roles or [None]
        self._grippers = torch.tensor([role == "gripper" for role in roles], device=policy.device)
        """A mask of the gripper dimensions, which get no noise: a slightly wrong grip only drops the object."""

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, **options: Any) -> np.ndarray:
        spreads = np.array([[self._spreads[episode_seed(each)]] for each in cast(list[int], seed)])
        shifts = spreads * self._random.standard_normal((len(spreads), self._policy.config.sample_size))
        shifted = self._policy.tensors(history) | {_SHIFT: torch.from_numpy(shifts).float()}
        return self._policy.in_blocks(shifted, int(self._random.integers(2**63)), self._decide, **options)

    def _decide(self, history: Tensors, noise: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
        network = cast(PolicyNetwork, self._policy.network)
        features, seen = network.observe(history)
        sample = self._policy.sample(network.denoiser, network.conditioner(features), noise)
        shifted = network.decode(sample + self._ramp * history[_SHIFT][:, None], seen)
        return torch.where(self._grippers, network.decode(sample, seen), shifted), None


MAX_DEMONSTRATIONS, BLOCK_EPISODES = 200, 10
STATE_COLUMNS = ("states", "full_state")


@dataclass(frozen=True)
class TrainingDemonstrations:
    """The demonstrations that a policy was trained on, with the augmentations of that training."""

    data: TrainingData
    transforms: list[Transform]
    """The augmentations that change how the room looks in a batch's frames."""
    displacement: Displacement | None
    states: np.ndarray | None
    """The simulator's states (steps, size), if the dataset has them."""

    @property
    def segments(self) -> np.ndarray:
        """The start and stop rows (episodes, 2) of the demonstrations that practice reads."""
        segments = self.data.split.training
        return segments[np.sort(np.random.default_rng(0).permutation(len(segments))[:MAX_DEMONSTRATIONS])]

    def windows(self) -> Iterator[tuple[Columns, np.ndarray]]:
        """Yield (windows, windows per episode) for blocks of demonstrations, subsampled about as in practice."""
        data, spec = self.data, self.data.spec
        latest = data.training[:, spec.executed.start].numpy()
        episodes = [np.flatnonzero((start <= latest) & (latest < stop)) for start, stop in self.segments]
        episodes = [each[:: max(1, len(each) // WINDOWS_WITHOUT)] for each in episodes if len(each)]
        for start in range(0, len(episodes), BLOCK_EPISODES):
            block = episodes[start : start + BLOCK_EPISODES]
            batch = data.batch(data.training[np.concatenate(block)], spec.observations)
            data.complete(batch)
            tensors, lengths = batch.history | {ACTIONS: batch.actions}, np.array([len(each) for each in block])
            yield {name: values.cpu().numpy() for name, values in tensors.items()}, lengths


def recipe_of(config: PolicyConfig) -> Settings:
    """The settings of the policy's latest imitation training, as far as its config records them."""
    training = config.training
    while "started_from" in training:
        training = training["started_from"]
    try:
        return msgspec.convert(training.get("settings", {}), Settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's training settings are not valid ({error}). Undo the edit.") from error


def data_paths_of(policy: TorchPolicy) -> tuple[str, ...]:
    """The datasets that the policy's run folder names, if it has one."""
    if policy.folder is None or policy.folder.name != RUN_CHECKPOINT:
        return ()
    return RunFolder(policy.folder.parent).data_names()


def load_demonstrations(policy: TorchPolicy, names: tuple[str, ...], device: torch.device) -> TrainingDemonstrations:
    """Open the datasets `names` with the split of training, so that what was held out stays unseen."""
    network = proposer_of(policy.network)
    config, recipe = replace(network.config, chooser=None), replace(recipe_of(policy.config), data=names)
    embeddings = policy.instructions.embeddings if policy.instructions else None
    try:
        with open_datasets(recipe) as source:
            layout = layout_for_policy(config, source)
            data = TrainingData(source, layout, config, recipe, device, embeddings, again=True)
            states = next((source.read_all(key) for key in STATE_COLUMNS if key in source.columns), None)
    except DataError as error:
        raise DataError(f"{error} Practice reads the policy's demonstrations: name them with --data.") from error
    log.info("Practising beside %s demonstrated steps.", f"{len(data.training_rows):,}")
    demonstrations = data.demonstrations()
    cameras = (each for each in network.encoders if isinstance(each, HandCamera))
    transforms = [each for camera in cameras for each in camera.transforms(demonstrations)]
    displacement = fitted_displacement(config, demonstrations, recipe.displacement)
    return TrainingDemonstrations(data, transforms, displacement, states)
