"""Everything that can be set about practice. Each field is a flag of `improve` and a keyword of `practise()`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS, SELECTION_SEEDS
from diffusion_policy.policy.config import Choosing, SamplerName, require_range

Algorithm = Literal["apex", "apex-ddpg", "impala", "qmix", "vdn", "iql"]
DEFAULT_MINUTES = 10.0
MAX_ACTORS = 1024


@dataclass(frozen=True, kw_only=True)
class Practice:
    algo: Algorithm = "apex"
    """The learner. The last three train a team."""
    minutes: float | None = None
    """Stop after this much wall-clock time, start-up and checks included. With no budget at all, 10."""
    steps: int | None = None
    """Stop after this many updates."""
    seed: int = 0
    """Seeds the chooser, the episodes and the noise."""
    actors: int = 0
    """Processes that play, on Ray. With 0, playing and learning take turns in this process."""
    address: str | None = None
    """Join the Ray cluster at HOST:PORT, in place of starting a local one."""

    env: str | None = None
    """pusht, pusht-pair, a Gymnasium id or pettingzoo:ID. By default the policy's own; for a team on Push-T,
    pusht-pair."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of the environment, laid over those of training."""
    env_keys: dict[str, str] = field(default_factory=dict)
    """Where each feature is in the environment's observation."""
    reward: Literal["success", "env"] | None = None
    """1 at the first success, or the environment's reward. By default success for Push-T, and otherwise env."""
    reward_scale: float | None = None
    """Multiplies rewards. By default, what brings the first episodes' returns to about 1."""
    discount: float = 0.95
    """For each chunk."""

    proposals: int | None = None
    """Chunks to choose from. By default 8, and 1 for apex-ddpg."""
    sampler: SamplerName | None = None
    """How they are sampled, in practice and afterwards. By default the policy's own; ddim is far quicker than ddpm."""
    sampling_steps: int | None = None
    """Denoising steps a proposal."""
    jitter: float = 0.05
    """The spread of each proposal's random shift, in the denoiser's units. On Push-T, 0.05 is 3 pixels."""
    offset: float = 0.15
    """apex-ddpg: the most that it moves an action, in the same units."""
    width: int = 128
    """Of the chooser's hidden layers."""
    layers: int = 3
    """How many it has."""
    recurrent: bool = False
    """Teams: give the chooser a GRU, which also reads the chunk last taken."""

    round_episodes: int = 128
    """Episodes that an actor plays side by side. Outside Push-T, at most 32."""
    batch_size: int = 512
    """Decisions an update."""
    reuse: float | None = None
    """How often the learner uses a decision, on average, before it waits for new ones. By default 4; for impala 2, and
    for a team 8."""
    capacity: int = 100_000
    """Decisions that the replay holds. A team's episodes count as if they ran to the step limit."""
    replay: Literal["uniform", "proportional", "rank"] = "proportional"
    """How the replay is sampled."""
    n_steps: int = 3
    """apex and apex-ddpg: chunks of reward before a target bootstraps."""
    trace: float | None = None
    """impala: V-trace's c_max, 0.5. Teams: TD(lambda)'s lambda, 0.7. Lower values trust the value function sooner."""
    first_epsilon: float | None = None
    """Teams: the share of random choices at first. By default 1, or 0.1 when starting from a chooser."""
    entropy: float = 0.001
    """impala: the weight of the entropy bonus."""
    learning_rate: float = 1e-3
    """It falls to a tenth over the second half of the budget."""
    average_rate: float = 0.02
    """How fast the averaged weights follow. They give the targets, and they are what is saved."""

    rollouts: int = 256
    """Episodes on selection seeds at each check; 0 turns them off."""
    checks: int = 4
    """How many times in the run to measure the policy."""
    save_every_s: float = 20.0
    """Seconds between saves."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""
    device: str = "auto"
    """For this process: auto, cpu, mps, cuda or cuda:N. Ray's actors use one CPU core each."""
    threads: int | None = None
    """CPU threads of this process. By default, the cores that local actors leave."""

    def __post_init__(self) -> None:
        limits: dict[str, tuple[float, ...]] = {
            "minutes": (0.001,),
            "steps": (1,),
            "seed": (0, REPORTING_SEEDS.stop - 1),
            "actors": (0, MAX_ACTORS),
            "reward_scale": (1e-30,),
            "discount": (0, 1),
            "offset": (0.001, 2),
            "round_episodes": (1, 4096),
            "batch_size": (1, 65_536),
            "reuse": (0.01, 1000),
            "capacity": (1, 10**8),
            "n_steps": (1, 1000),
            "trace": (0, 1),
            "first_epsilon": (0, 1),
            "entropy": (0, 10),
            "learning_rate": (1e-12, 10),
            "average_rate": (1e-6, 1),
            "rollouts": (0, len(SELECTION_SEEDS)),
            "checks": (1, 1000),
            "save_every_s": (0,),
            "threads": (1, 1024),
        }
        for name, limit in limits.items():
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), *limit)
        if self.address is not None and not self.actors:
            raise SettingsError("--address is where the actors run, and there are none. Add --actors N.")
        if self.recurrent and not self.for_teams:
            raise SettingsError(f"--recurrent is for a team's learners, not for {self.algo}. Leave it out.")
        if self.choosing().proposals == 1 and self.algo != "apex-ddpg":
            raise SettingsError(f"With one proposal, {self.algo} has nothing to choose. Use --proposals 2 or more.")

    @property
    def for_teams(self) -> bool:
        return self.algo in ("qmix", "vdn", "iql")

    def unread(self) -> set[str]:
        """The settings that this learner has no use for."""
        readers = {"offset": ["apex-ddpg"], "n_steps": ["apex", "apex-ddpg"], "entropy": ["impala"]}
        names = {name for name, algorithms in readers.items() if self.algo not in algorithms}
        names |= {"capacity", "replay"} if self.algo == "impala" else set() if self.for_teams else {"trace"}
        return names if self.for_teams else names | {"first_epsilon"}

    def trace_in_force(self) -> float:
        return (0.7 if self.for_teams else 0.5) if self.trace is None else self.trace

    def choosing(self) -> Choosing:
        nudges = self.algo == "apex-ddpg"
        proposals = (1 if nudges else 8) if self.proposals is None else self.proposals
        return Choosing(
            proposals=proposals, jitter=self.jitter, width=self.width, layers=self.layers, offset=self.offset * nudges
        )
