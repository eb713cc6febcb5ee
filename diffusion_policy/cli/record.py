"""`diffusion-policy record`."""

from dataclasses import dataclass, field
from pathlib import Path

from diffusion_policy.cli.parsing import JsonObject, parse


@dataclass(frozen=True)
class Options:
    """Record a policy's rollouts as a replay-buffer zarr, labelled as rollouts."""

    policy: str
    """A run folder, a checkpoint folder or a bundled policy."""
    out: Path
    """The zarr to create: a folder, or a file if the name ends in .zip."""
    episodes: int = 200
    """How many episodes to keep."""
    seed: int = 1000
    """The first seed. Recording stays below 50000, clear of selection and reporting."""
    only_successes: bool = False
    """Keep only the episodes that reach the goal."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Arguments of the environment, as JSON."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "record", arguments)

    from diffusion_policy.evaluation.record import record_rollouts

    record_rollouts(
        options.policy,
        options.out,
        episodes=options.episodes,
        seed=options.seed,
        only_successes=options.only_successes,
        env_kwargs=options.env_kwargs,
    )
    print(f"Recorded {options.episodes} rollouts of {options.policy} in {options.out}")
