"""Everything that can be set about a training run. Each field is a flag of `train` and a keyword of `train()`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.policy.config import Architecture, require_range
from diffusion_policy.spec import check_horizons

BUDGETS = ("steps", "minutes", "epochs")
LISTS = ("data", "observe", "action", "rotations")
"""A single word may stand for a list of one."""
MAX_BATCH = 65_536


@dataclass(frozen=True, kw_only=True)
class Settings(Architecture):
    preset: str = "fast"
    """The recipe that the other settings start from."""
    data: tuple[str, ...] = ("pusht-bundled",)
    """One or more datasets: a zarr, a LeRobot folder or Hub id, an HDF5 file, pusht-bundled or pusht-human."""
    observe: tuple[str, ...] = ()
    """What the policy sees, such as: img 'state[0:2]' arm=joints+gripper. By default every camera and vector."""
    action: tuple[str, ...] = ()
    """The columns or slices that, joined, are the action. By default the dataset's own."""
    relative_to: str | None = None
    """Predict the action's leading numbers as offsets from this observation, or from a slice of it."""
    rotations: tuple[str, ...] = ()
    """Learn these as 6-D rotations, such as: 'action[3:7]=xyzw' eef_quat=wxyz 'action[3:6]=axis-angle'."""
    init: str | None = None
    """Fine-tune this policy, keeping its networks and its scaling."""
    encoder_weights: str = "timm/resnet18.a1_in1k"
    """The pretrained encoder: a Hugging Face model or a local file."""
    env: str | None = None
    """pusht, a Gymnasium id, or none. By default Push-T data is recognised by its layout."""
    env_keys: dict[str, str] = field(default_factory=dict)
    """Where each feature is in the environment's observation."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment, as JSON."""
    seed: int = 0
    """Seeds the weights, the batches and the noise."""

    steps: int | None = None
    """Stop after this many updates. Of several budgets, the first to run out ends the run."""
    minutes: float | None = None
    """Stop after this much wall-clock time, loading and rollouts included."""
    epochs: int | None = None
    """Stop after this many passes over the windows."""

    obs_horizon: int = 2
    """Steps that the policy observes."""
    pred_horizon: int = 16
    """Actions that it predicts."""
    action_horizon: int = 8
    """Actions that it executes before it plans again."""

    batch_size: int = 64
    """Windows an update."""
    noise_draws: int = 2
    """Noise draws a window. They share one pass through the encoder."""
    prioritized: bool = False
    """Draw windows by their latest denoising loss, with importance weights, rather than in shuffled passes."""
    locator_batch_size: int = 48
    """Frames an update for the locator."""
    hindsight: bool = True
    """In the body's frame, take for a window's goal a pose that its episode went on to reach."""
    symmetry: bool = True
    """Mirror half of each batch, where the task declares a symmetry."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon on hidden matrices and AdamW on the rest, or AdamW alone."""
    muon_steps: int = 5
    """Newton-Schulz steps with which Muon orthogonalises an update."""
    learning_rate: float = 3e-3
    """The peak learning rate."""
    betas: tuple[float, float] = (0.9, 0.99)
    """AdamW's betas."""
    weight_decay: float = 0.05
    """Decoupled weight decay. Beside Muon, AdamW applies none."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm; 0 turns that off."""
    warmup_steps: int = 50
    """Updates over which the learning rate rises."""
    schedule: Literal["trapezoid", "cosine"] = "trapezoid"
    """After the warm-up: flat and then linear to zero over the last 70% of the budget, or a cosine."""
    ema_steps: int = 400
    """The policy is an average of the weights over about this many updates."""
    ema_power: float | None = None
    """Average with the authors' warm-up instead: a rate of updates ** -power."""

    max_episodes: int | None = None
    """Train on at most this many episodes, drawn at random."""
    holdout: float = 0.03
    """The share of episodes kept back for the action error. With under 10 episodes, the end of each is."""
    holdout_windows: int = 512
    """At most this many held-out windows are measured."""
    rollouts: int = 32
    """Episodes on selection seeds at each check; 0 turns them off."""
    checks: int = 4
    """How many times in the run to measure the policy."""
    save_every_s: float = 20.0
    """Seconds between saves. A model that is slow to write is saved less often."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""

    frames_in_memory_gb: float = 1.5
    """Frames that take more than this, once resized, stream from a cache on disk."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 where the hardware has it, and otherwise float32."""
    threads: int | None = None
    """CPU threads. By default, torch's choice."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_horizons(self.obs_horizon, self.pred_horizon, self.action_horizon)
        require_range("The number of datasets", len(self.data), 1, 1000)
        limits: dict[str, tuple[float, ...]] = {
            "seed": (0, REPORTING_SEEDS.stop - 1),
            "steps": (1,),
            "minutes": (0.001,),
            "epochs": (1,),
            "batch_size": (2, MAX_BATCH),
            "locator_batch_size": (2, MAX_BATCH),
            "noise_draws": (1, 64),
            "muon_steps": (1, 20),
            "learning_rate": (1e-12, 10),
            "weight_decay": (0, 10),
            "max_grad_norm": (0,),
            "warmup_steps": (0,),
            "ema_steps": (1,),
            "ema_power": (0.01, 1),
            "max_episodes": (1,),
            "holdout": (0, 0.5),
            "holdout_windows": (2,),
            "rollouts": (0, len(SELECTION_SEEDS)),
            "checks": (1, 1000),
            "save_every_s": (0,),
            "frames_in_memory_gb": (0,),
            "threads": (1, 1024),
        }
        for name, limit in limits.items():
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), *limit)
        for beta in self.betas:
            require_range("A beta", beta, 0, 0.99999)

    def architecture(self) -> Architecture:
        return Architecture(**{entry.name: getattr(self, entry.name) for entry in fields(Architecture)})
