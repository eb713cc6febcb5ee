"""Everything that can be set about a run. Each field is a flag of its command and a keyword of its function."""

import json
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from diffusion_policy.configs import Count, Fraction, SamplerName, require_known
from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.kinds import DEFAULT_DATA
from diffusion_policy.spec import check_horizons

BUDGETS = ("steps", "minutes", "epochs")
HORIZONS = ("obs_horizon", "pred_horizon", "action_horizon")
FEW_EPISODES = 10
"""With fewer episodes than this, the end of each is held out rather than whole episodes."""
LISTS = ("data", "data_weights", "observe", "action", "rotations", "profile", "instructions", "set")
EPISODE_LISTS = ("episodes", "skip_episodes", "holdout_episodes")
Amount = Annotated[float, Meta(ge=0, le=1e9)]
BatchSize = Annotated[int, Meta(ge=2, le=65_536)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
LearningRate = Annotated[float, Meta(gt=0, le=10)]
Rollouts = Annotated[int, Meta(ge=0, le=len(SELECTION_SEEDS))]
_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The settings that imitation and practice have in common."""

    steps: Count | None = None
    """Stop after this many updates. Of several budgets, the first to run out ends the run."""
    minutes: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    """Stop after this much wall-clock time, loading and checks included."""
    seed: Annotated[int, Meta(ge=0, lt=REPORTING_SEEDS.stop)] = 0
    """Seeds the weights, the batches and the noise."""
    env: str | None = None
    """The task: pusht, pusht-pair, an arm such as metaworld/TASK, a Gymnasium id, pettingzoo:ID or none.

    By default, the data's.
    """
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    env_keys: dict[str, str] = field(default_factory=dict)
    sampler: SamplerName | None = None
    """The sampler. By default the policy's own: euler for flow, ddpm for noise and ddim for velocity."""
    sampling_steps: Count | None = None
    """Denoising steps for each chunk."""
    rollouts: Rollouts = 32
    """Episodes on selection seeds at each check; 0 turns them off."""
    checks: Annotated[int, Meta(ge=1, le=1000)] = 4
    """The number of checks in the run. A check evaluates the policy, on held-out data or in rollouts."""
    save_every_s: Amount = 20.0
    """Seconds between saves. A model that is slow to write is saved less often."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """CPU threads of this process. By default, the cores that are free."""


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    preset: str = "fast"
    """The recipe that the other settings start from."""
    data: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1000)] = (DEFAULT_DATA,)
    """One or more datasets: a zarr, LeRobot folder, Hub id, HDF5 file, or a name: pusht-human, metaworld/TASK."""
    data_weights: tuple[Annotated[float, Meta(gt=0, le=1e9)], ...] = ()
    """Each dataset's share of a batch, whatever its size: 1 1 is half and half. By default all steps count alike."""
    episodes: str | None = None
    """Use only these episodes, such as 0-9,20. With several datasets, they are numbered consecutively."""
    skip_episodes: str | None = None
    """Leave these episodes out."""
    observe: tuple[str, ...] = ()
    """What the policy sees, such as: img 'state[0:2]' arm=joints+gripper. By default all that a robot senses."""
    action: tuple[str, ...] = ()
    """The columns or slices that, joined, are the action. By default the dataset's own."""
    instructions: tuple[str, ...] = ()
    """What the robot does in each dataset, in words, one for each. By default the datasets' own tasks."""
    relative_to: str | None = None
    """Predict the action's leading numbers as offsets from this observation, or from a slice of it."""
    rotations: tuple[str, ...] = ()
    """Learn these as 6-D rotations, such as: 'action[3:7]=xyzw' eef_quat=wxyz 'action[3:6]=axis-angle'."""
    profile: tuple[str, ...] = ()
    """Override the fitted robot profile, such as: 'action[0:3]=step' 'action[6]=step,rest:1' 'state[2]=period:360'."""
    init: str | None = None
    """Fine-tune this policy, keeping its networks and its scaling."""
    epochs: Count | None = None
    """Stop after this many passes over the windows."""

    obs_horizon: int = 2
    """Steps that the policy observes."""
    pred_horizon: int = 16
    """Actions that the policy predicts in one chunk."""
    action_horizon: int = 8
    """Actions of each chunk that the policy executes before it plans again."""

    encoder: str = "compact"
    """Each camera's encoder: hand, compact, resnet18, pretrained, one that a package adds, or none for no cameras."""
    encoder_weights: str = "timm/resnet18.a1_in1k"
    """The pretrained encoder: a Hugging Face model or a local file."""
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = None
    """Shrink frames until no side is longer than this, before any crop."""
    crop_ratio: Annotated[float, Meta(ge=0.1, le=1)] = 1.0
    """The fraction of each image side to keep: a random crop in training, the centre afterwards."""
    colour_jitter: Fraction = 0.0
    """In training, change brightness, contrast and saturation by up to this fraction."""
    motion: bool | None = None
    """Also give the network each vector's change from step to step."""
    blur_state: bool | None = None
    """Give the network only the latest state, with training noise shaped like the differences between episodes."""
    relative_actions: bool = True
    """Predict offsets from an observation that the actions track. The arm preset also learns deltas as targets."""
    relative_points: bool = True
    """If the actions track an observation, also give the network the keypoints relative to it."""
    body_frame: bool = False
    """Plan in the frame of the pushed body, if the task declares one, as Push-T does, and the data holds its pose."""
    hindsight: bool = True
    """In the body's frame, train with hindsight goals: poses that each episode really went on to reach."""
    symmetry: bool = True
    """Mirror half of each batch, where the task declares a symmetry."""
    denoiser: str = "compact"
    """The denoiser: compact (a small UNet), mlp, or the paper's unet or transformer."""
    objective: str = "flow"
    """The training objective: flow (flow matching), coarse (only its high-noise half), noise or velocity."""
    prefix: bool = True
    """Also learn to continue a chunk from the actions that are executed while the chunk is being computed."""
    set: dict[str, Any] = field(default_factory=dict)

    batch_size: BatchSize = 64
    """Windows in each update."""
    auxiliary_batch_size: BatchSize = 48
    """Steps in each update of a network with a loss of its own, such as Push-T's locator."""
    noise_draws: Annotated[int, Meta(ge=1, le=64)] = 2
    """Noise draws for each window. They share one pass through the encoders."""
    stored_share: Fraction = 0.0
    """The final fraction of the budget, which freezes the sensors' encoders and trains on their stored outputs."""
    stored_batch_size: BatchSize = 512
    """Windows in each update on stored encoder outputs (see --stored-share)."""
    stored_blur: Fraction = 1.0
    """The fraction of the --blur-state noise that remains while training on stored encoder outputs."""
    stored_decay: Annotated[float, Meta(ge=0, le=100)] = 1.0
    """The factor on --weight-decay while training on stored encoder outputs."""
    feature_noise: Annotated[float, Meta(ge=0, le=10)] = 0.0
    """The noise added to stored encoder outputs, as a fraction of their standard deviation."""
    displacement: Annotated[float, Meta(ge=0, le=10)] = 0.0
    """Perturb the robot's state by this fraction of its typical movement, on stored outputs or without a camera."""
    prioritized: bool = False
    """Draw windows by their latest denoising loss, with importance weights, rather than in shuffled passes."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon on hidden matrices and AdamW on the rest, or AdamW alone."""
    muon_steps: Annotated[int, Meta(ge=1, le=20)] = 5
    """Newton-Schulz steps with which Muon orthogonalises an update."""
    muon_rows: Count | None = None
    """Muon orthogonalises blocks of at most this many rows separately, which is cheaper. By default, whole matrices."""
    learning_rate: LearningRate = 3e-3
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """AdamW's betas."""
    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 0.05
    """Decoupled weight decay. Beside Muon, AdamW applies none."""
    max_grad_norm: Amount = 1.0
    """Clip the gradient to this norm; 0 turns that off."""
    warmup_steps: Annotated[int, Meta(ge=0)] = 50
    """Updates over which the learning rate rises."""
    schedule: Literal["trapezoid", "cosine"] = "trapezoid"
    """After the warm-up: flat and then linear to zero over the last 70% of the budget, or a cosine."""
    ema_steps: Count = 400
    """The policy is an average of the weights over about this many updates."""
    ema_power: Annotated[float, Meta(ge=0.01, le=1)] | None = None
    """Use the Diffusion Policy authors' moving average instead of --ema-steps: a rate of updates ** -power."""

    trim_idle: bool = True
    """Leave out the steps at the start and the end of an episode in which the robot stands still."""
    max_episodes: Count | None = None
    """Train on at most this many episodes, drawn at random."""
    holdout: Annotated[float, Meta(ge=0, le=0.5)] = 0.03
    """The fraction of episodes held out to measure action error. With under 10, each episode's end is held out."""
    holdout_episodes: str | None = None
    """Hold out these episodes, such as 3,17, in place of a fraction that is drawn at random."""
    holdout_windows: Annotated[int, Meta(ge=2)] = 512
    """At most this many held-out windows are measured."""
    keep_checkpoints: bool = False
    """Keep the policy of each check, in checkpoints/UPDATE in the run folder."""
    frames_in_memory_gb: Amount = 1.5
    """Frames that take more than this, once resized, stream from a cache on disk."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The training precision. auto is bfloat16 where the hardware supports it, and otherwise float32."""

    def __post_init__(self) -> None:
        check_horizons(self.obs_horizon, self.pred_horizon, self.action_horizon)
        if self.data_weights and self.prioritized:
            raise SettingsError("--prioritized draws windows by their loss, and not by --data-weights. Leave one out.")


def read_settings_file(path: Path) -> dict[str, Any]:
    """Read `--config FILE.toml`, whose keys are the flags of `train`, with dashes or underscores."""
    try:
        with path.open("rb") as file:
            if len(raw := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise SettingsError(f"{path} is over 1 MB, so it is not a settings file. Check --config.")
        content = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}. Write lines such as seed = 1, in UTF-8.") from error
    changes = {key.replace("-", "_"): value for key, value in content.items()}
    if len(changes) < len(content):
        raise SettingsError(f"{path} gives a setting twice, with dashes and with underscores. Remove one.")
    require_known(changes, [*(entry.name for entry in fields(Settings)), "out", "resume"], f" in {path}")
    if not isinstance(changes.get("out", ""), str) or not isinstance(changes.get("resume", False), bool):
        raise SettingsError(f"In {path}, out must be a path in quotes, and resume true or false.")
    if isinstance(parts := changes.get("set"), dict):  # TOML reads denoiser.layers = 4 as a table within a table.
        for part in [part for part, values in parts.items() if isinstance(values, dict)]:
            parts |= {f"{part}.{name}": value for name, value in parts.pop(part).items()}
    return changes
