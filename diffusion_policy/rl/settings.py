"""Everything that can be set about practice. Each field is a flag of `improve` and a keyword of `practise()`."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from diffusion_policy.configs import Fraction, Width
from diffusion_policy.errors import SettingsError
from diffusion_policy.training.recipes.settings import LearningRate, Rollouts, RunSettings

Algorithm = Literal["teacher", "self", "apex", "apex-ddpg", "impala", "qmix", "vdn", "iql"]
DEFAULT_MINUTES = 10.0


@dataclass(frozen=True, kw_only=True)
class PracticeSettings(RunSettings):
    algo: Algorithm = "apex"
    """The algorithm. teacher distils a policy that reads MuJoCo's state into the camera policy, and self trains a
    policy on its own successes. In a slow simulator, the default is the first of these two that can be used. The rest
    train a chooser, which picks among the frozen policy's chunks; qmix, vdn and iql do so for a team of agents."""
    teacher_algo: Literal["self", "apex", "impala"] = "self"
    """teacher: the algorithm with which the teacher improves before it is distilled."""
    data: Annotated[tuple[str, ...], Meta(max_length=1000)] = ()
    """The policy's demonstrations, for teacher, self and apex. By default those that its run folder names."""
    privileged: bool = False
    """impala: let the value function, which is not saved, also read the simulator's full state."""
    actors: Annotated[int, Meta(ge=0, le=1024)] = 0
    """The number of Ray processes that play episodes. With 0, playing and learning take turns in this process."""
    address: str | None = None
    """Join the Ray cluster at HOST:PORT, in place of starting a local one."""

    reward: Literal["success", "env"] | None = None
    """The reward: 1 at the first success, or the environment's own. By default success, if it is reported."""
    reward_scale: Annotated[float, Meta(ge=1e-30, le=1e30)] | None = None
    """The factor on rewards. By default, the one that brings the first episodes' returns to about 1."""
    discount: Fraction = 0.95
    """The discount factor, applied once for each chunk."""

    proposals: Annotated[int, Meta(ge=1, le=64)] | None = None
    """The number of action chunks that the policy proposes to the chooser. By default 8, and 1 for apex-ddpg."""
    jitter: Fraction = 0.05
    """The standard deviation of each proposal's random shift, in the denoiser's units."""
    offset: Annotated[float, Meta(ge=0.001, le=2)] = 0.15
    """apex-ddpg: the most that the learned offset moves an action, in the denoiser's units."""
    width: Width = 128
    """The width of the chooser's hidden layers."""
    layers: Annotated[int, Meta(ge=1, le=16)] = 3
    """The number of the chooser's hidden layers."""
    recurrent: bool = False
    """Teams: give the chooser a GRU, which also reads the chunk last taken."""

    round_episodes: Annotated[int, Meta(ge=1, le=4096)] = 128
    """Episodes that an actor plays before sending them to the learner; 8 for teacher, self and simulated arms. In a
    Gymnasium environment, at most 32."""
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] = 512
    """Decisions (choices of a chunk) in each update. For teacher and self it counts training windows: 256, or if they
    hold frames, the policy's training batch size up to 128."""
    reuse: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    """How often the learner uses a decision, on average, before it waits for new ones. By default 4; for impala 2, for
    a team 8, for apex on an arm 32, and for teacher and self 192, or 24 if the replay holds frames."""
    capacity: Annotated[int, Meta(ge=1, le=10**8)] = 100_000
    """Decisions that the replay holds. A team's episodes count as if they ran to the step limit."""
    replay: Literal["uniform", "proportional", "rank"] = "proportional"
    """How the replay is sampled: uniformly, in proportion to priority (the TD error), or by the priority's rank."""
    n_steps: Annotated[int, Meta(ge=1, le=1000)] = 3
    """apex and apex-ddpg: the n of the n-step return, counted in chunks."""
    trace: Fraction | None = None
    """impala: V-trace's c_max, by default 0.5. Teams: the lambda of TD(lambda), by default 0.7. Lower values rely more
    on the value function."""
    first_epsilon: Fraction | None = None
    """Teams: the initial epsilon of epsilon-greedy exploration. By default 1, or 0.1 from a trained chooser."""
    entropy: Annotated[float, Meta(ge=0, le=10)] = 0.001
    """impala: the weight of the entropy bonus."""
    learning_rate: LearningRate = 1e-3
    """The learning rate, which falls to a tenth over the second half of the budget. For teacher and self it is half
    that of training, and falls to zero."""
    average_rate: Annotated[float, Meta(gt=0, le=1)] = 0.02
    """The update rate of the weights' moving average, which is the target network and the policy that is saved. For
    teacher and self 0.005."""

    rollouts: Rollouts = 256
    """The most episodes on selection seeds at each check; 64 for teacher, self and arms. With 0, the last policy is
    kept even if it is worse."""

    def __post_init__(self) -> None:
        if self.address is not None and not self.actors:
            raise SettingsError("--address is where the actors run, and there are none. Add --actors N.")
        if self.recurrent and not self.for_teams:
            raise SettingsError(f"--recurrent is for a team's learners, not for {self.algo}. Leave it out.")
        if self.privileged and self.algo != "impala":
            raise SettingsError("Only impala has a critic that is not saved, for --privileged. Add --algo impala.")
        if self.proposals == 1 and self.algo != "apex-ddpg":
            raise SettingsError(f"With one proposal, {self.algo} has nothing to choose. Use --proposals 2 or more.")

    @property
    def for_teams(self) -> bool:
        return self.algo in ("qmix", "vdn", "iql")

    @property
    def imitates(self) -> bool:
        """Whether the algorithm trains the policy itself, rather than a chooser."""
        return self.algo in ("teacher", "self")

    def unread(self) -> set[str]:
        """The names of the settings that have no effect on `algo`."""
        if self.algo == "teacher":
            return replace(self, algo=self.teacher_algo).unread() - {"teacher_algo", "data"} | {"reward_scale"}
        apex = ["apex", "apex-ddpg"]
        readers = {"offset": ["apex-ddpg"], "n_steps": apex, "entropy": ["impala"], "data": ["self", *apex]}
        names = {"teacher_algo", *(name for name, algorithms in readers.items() if self.algo not in algorithms)}
        if self.algo == "self":
            names |= {"proposals", "jitter", "width", "layers", "replay", "discount", "reward_scale"}
        names |= {"capacity", "replay"} if self.algo == "impala" else set() if self.for_teams else {"trace"}
        return names if self.for_teams else names | {"first_epsilon"}

    def trace_in_force(self) -> float:
        """`trace`, or this learner's default for it."""
        return (0.7 if self.for_teams else 0.5) if self.trace is None else self.trace
