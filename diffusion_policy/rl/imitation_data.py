"""Playing new starts for windows to train on."""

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
from diffusion_policy.models.augmentation import ACTIONS, Transform, path_of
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
from diffusion_policy.training.setup import fitted_displacement, opened

log = logging.getLogger(__name__)


# MERGED Keeping what a simulator showed during practice, and cutting each episode into training windows.


WINDOWS_WITH_FRAMES, WINDOWS_WITHOUT = 24, 48
"""About how many windows an episode gives. Drawing a frame costs as much as several steps of physics."""


def window_stride(spec: Spec, episode_steps: float, *, frames: bool) -> int:
    """The steps between windows. Where that is about as often, windows use the frames that plans need anyway."""
    stride = episode_steps / (WINDOWS_WITH_FRAMES if frames else WINDOWS_WITHOUT)
    if frames and spec.action_horizon <= 1.5 * stride:
        return spec.action_horizon * max(1, round(stride / spec.action_horizon))
    return max(1, round(stride))


class EpisodeRecorder:
    """A simulator that keeps the latest batch's vectors at every step, and its frames where a window reads them."""

    def __init__(self, simulator: GuardedSimulator, spec: Spec) -> None:
        self._simulator, self._spec = simulator, spec
        self.stride, self.frames_kept, self.player_sees = 1, 0, True
        """The steps between windows, the frames of each, and whether the policy that plays reads any."""
        self._steps: list[tuple[np.ndarray, Arrays]] = []
        self._now: tuple[Arrays, bool] | None = None
        """The latest observation, and whether its frames were drawn for it."""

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
    """One episode's windows: what was observed, with so many `frames`, the actions, and the `paths` of some vectors."""
    latest = np.arange(0, len(steps), stride)[:, None]
    window = (latest + np.arange(spec.pred_horizon) - spec.executed.start).clip(0, len(steps) - 1)
    history, columns = window[:, : spec.obs_horizon], {ACTIONS: actions[window]}
    for name in steps[0]:
        if name in spec.sensors:  # Older frames than the policy reads repeat the oldest that it does.
            drawn = np.maximum(history, latest - frames + 1)
            columns[name] = np.array([[steps[step][name] for step in each] for each in drawn.tolist()])
        else:
            values = np.array([each[name] for each in steps], None if name in spec.of_kind("text") else np.float32)
            columns |= {name: values[history]} | ({path_of(name): values[window]} if name in paths else {})
    return columns


def joined(episodes: Sequence[Columns]) -> tuple[Columns, np.ndarray]:
    """The windows of all the episodes, and how many each has."""
    columns = {name: np.concatenate([each[name] for each in episodes]) for name in next(iter(episodes), ())}
    return columns, np.array([len(each[ACTIONS]) for each in episodes], np.int64)


LARGEST_SHIFT = 0.6
"""How far a policy that imitates itself explores, in the denoiser's units."""
TIMED_SUCCESSES, PATIENCE = 8, 1.5
"""After so many successes, an episode is given up at this multiple of the steps that three in four of them take."""


class ImitatingActor:
    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: PracticeSettings,
        index: int,
        life: tuple[int, ...],
        observed: Spec | None = None,
    ) -> None:
        """`observed` is the policy's spec with any further vectors to keep."""
        self.policy = TorchPolicy(network).untraced()
        self._task, self._count, self._index = task, settings.round_episodes, index
        observed = observed or self.policy.spec
        self._recorder = EpisodeRecorder(GuardedSimulator(task, observed, ends_at_success=True), observed)
        self.random = np.random.default_rng([settings.seed, index, *life])
        self._success_steps: dict[bool, deque[int]] = defaultdict(lambda: deque(maxlen=64))
        """The lengths of recent successes, by whether the policy itself played."""

    def play(self, weights: Weights) -> Experience:
        load_arrays(self.policy.network, weights.arrays)
        played = self.episodes(self.policy, self._count, frames=True, largest_shift=LARGEST_SHIFT)
        return self.experience([(episode, cut if episode.success else None) for episode, cut in played], weights)

    def episodes(
        self, player: TorchPolicy, count: int, *, frames: bool, largest_shift: float = 0
    ) -> Iterator[tuple[Episode, Columns]]:
        """Let `player` play `count` new starts. Each comes with its windows, which may have the policy's `frames`.

        Each episode draws the spread of its chunks' random shifts from 0 to `largest_shift`.
        """
        task, recorder, config = self._task, self._recorder, self.policy.config
        lengths = self._success_steps[player is self.policy]
        # Of several tasks, the quick ones would set the limit for all.
        timed = len(lengths) >= TIMED_SUCCESSES and not config.spec.instructions
        limit = min(math.ceil(PATIENCE * np.quantile(lengths, 0.75)), task.max_steps) if timed else task.max_steps
        usual = float(np.median(lengths or [*config.trained_on.values()] or [task.max_steps]))
        recorder.frames_kept = frames * max((each.latest for each in config.frames.values()), default=0)
        recorder.stride = window_stride(config.spec, usual, frames=bool(recorder.frames_kept))
        recorder.player_sees = bool(player.spec.sensors)
        seeds = self.random.choice(RECORDING_SEEDS.stop, count, replace=False).tolist()
        acting = _Explorer(player, seeds, largest_shift, self.random) if largest_shift else player
        paths = [name for codec in config.codecs for name in codec.paths()]
        for number, rollout in enumerate(roll_out(acting, recorder, seeds, limit, task.most_side_by_side)):
            windows = recorder.windows(number % task.most_side_by_side, rollout, paths)
            lengths += [rollout.episode.length] * bool(rollout.episode.success)
            yield rollout.episode, windows | self._as_read(windows) if frames else windows

    def _as_read(self, windows: Columns) -> Columns:
        """The observations as the policy's encoders take them."""
        spec = self.policy.spec
        tensors = self.policy.tensors({name: windows[name] for name in spec.observations})
        columns = {name: values.numpy() for name, values in tensors.items()}
        for name, (latest, size) in self.policy.config.frames.items():
            shrunk = SHRINKERS[spec.observations[name].kind](np.concatenate(columns[name]), size)
            columns[name] = shrunk.reshape(-1, latest, *shrunk.shape[1:])
        return columns

    def experience(self, played: list[tuple[Episode, Columns | None]], weights: Weights) -> Experience:
        """Each episode comes with its windows, or with None if nothing is to be learnt from it."""
        columns, _ = joined([windows for _, windows in played if windows])
        lengths = np.array([len(windows[ACTIONS]) if windows else 0 for _, windows in played])
        episodes = [episode for episode, _ in played]
        succeeded = np.array([bool(episode.success) for episode in episodes])
        return Experience(columns, lengths, succeeded, episodes, weights.version, actor=self._index)

    def close(self) -> None:
        self._recorder.close()


class _Explorer(Policy):
    """Stands in for the policy in the rollout loop, and shifts each chunk at random, the more the later the step."""

    def __init__(
        self, policy: TorchPolicy, seeds: list[int], largest_shift: float, random: np.random.Generator
    ) -> None:
        self.spec, self.about, self._policy, self._random = policy.spec, policy.about, policy, random
        self._spreads = dict(zip(seeds, random.uniform(0, largest_shift, len(seeds)), strict=True))
        steps = torch.arange(self.spec.pred_horizon, device=policy.device) - self.spec.executed.start + 1
        self._ramp = (steps / self.spec.action_horizon).clamp(0, 1)[:, None]
        roles = self.spec.action.roles or [None]
        self._grips = torch.tensor([role == "gripper" for role in roles], device=policy.device)
        """A grip that is a little off only drops things."""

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
        return torch.where(self._grips, network.decode(sample, seen), shifted), None


_SHIFT = "the shift of a chunk"


# MERGED The demonstrations that a policy came from, and the recipe that it was trained by.


MOST_EPISODES, BLOCK_EPISODES = 200, 10
STATE_COLUMNS = ("states", "full_state")


@dataclass(frozen=True)
class TrainingDemonstrations:
    data: TrainingData
    rooms: list[Transform]
    """What puts a batch's frames into other rooms, as in training."""
    displacement: Displacement | None
    states: np.ndarray | None
    """(steps, size): the simulator's, if the dataset has them."""

    @property
    def stretches(self) -> np.ndarray:
        """(episodes, 2): those that practice reads."""
        stretches = self.data.split.training
        return stretches[np.sort(np.random.default_rng(0).permutation(len(stretches))[:MOST_EPISODES])]

    def windows(self) -> Iterator[tuple[Columns, np.ndarray]]:
        """Some windows of each episode, as practice cuts its own, with the number that each episode has."""
        data, spec = self.data, self.data.spec
        latest = data.training[:, spec.executed.start].numpy()
        episodes = [np.flatnonzero((start <= latest) & (latest < stop)) for start, stop in self.stretches]
        episodes = [each[:: max(1, len(each) // WINDOWS_WITHOUT)] for each in episodes if len(each)]
        for start in range(0, len(episodes), BLOCK_EPISODES):
            block = episodes[start : start + BLOCK_EPISODES]
            batch = data.batch(data.training[np.concatenate(block)], spec.observations)
            data.complete(batch)
            columns = {
                name: values.cpu().numpy() for name, values in (batch.history | {ACTIONS: batch.actions}).items()
            }
            yield columns, np.array([len(each) for each in block])


def recipe_of(config: PolicyConfig) -> Settings:
    """The settings of its latest imitation, as far as it tells them."""
    training = config.training
    while "started_from" in training:
        training = training["started_from"]
    try:
        return msgspec.convert(training.get("settings", {}), Settings)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The policy's training settings are not valid ({error}). Undo the edit.") from error


def data_of(policy: TorchPolicy) -> tuple[str, ...]:
    """What its run folder names, if it has one."""
    if policy.folder is None or policy.folder.name != RUN_CHECKPOINT:
        return ()
    return RunFolder(policy.folder.parent).data_names()


def load_taught(policy: TorchPolicy, names: tuple[str, ...], device: torch.device) -> TrainingDemonstrations:
    """The rows that imitation trained on, so that what it held out stays unseen."""
    network = proposer_of(policy.network)
    config, recipe = replace(network.config, chooser=None), replace(recipe_of(policy.config), data=names)
    embeddings = policy.instructions.embeddings if policy.instructions else None
    try:
        with opened(recipe) as source:
            layout = layout_for_policy(config, source)
            data = TrainingData(source, layout, config, recipe, device, embeddings, again=True)
            states = next((source.read_all(key) for key in STATE_COLUMNS if key in source.columns), None)
    except DataError as error:
        raise DataError(f"{error} Practice reads the policy's demonstrations: name them with --data.") from error
    log.info("Practising beside %s demonstrated steps.", f"{len(data.training_rows):,}")
    demonstrations = data.demonstrations()
    cameras = (each for each in network.encoders if isinstance(each, HandCamera))
    rooms = [each for camera in cameras for each in camera.transforms(demonstrations, vars(recipe))]
    return TrainingDemonstrations(data, rooms, fitted_displacement(config, demonstrations, recipe.displacement), states)
