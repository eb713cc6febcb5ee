"""`diffusion-policy record`: record demonstrations, a policy's rollouts or corrections of them."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from diffusion_policy.cli.parsing import JsonObject, parse, print_next
from diffusion_policy.errors import SettingsError
from diffusion_policy.terminal import tidy_when_killed


@dataclass(frozen=True)
class Options:
    """Record demonstrations with the mouse, a policy's rollouts, or corrections of them, as a replay-buffer zarr."""

    out: Path = Path("demos.zarr")
    """The zarr folder to create or append to. Uncorrected rollouts need a new path, which may end in .zip."""
    policy: str | None = None
    """Record this policy instead of the mouse: a run folder, a checkpoint folder or a bundled policy's name."""
    take_over: bool = False
    """Correct the policy as it runs: with the mouse while a button is down, or on Meta-World with a script."""
    episodes: int = 200
    """Stop once this many episodes have been kept."""
    seed: int = 1000
    """The first episode's seed. Recording stays below 50000, where the seeds for evaluation begin."""
    only_successes: bool = False
    """Keep only the rollouts that reach the goal."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Keyword arguments for the environment, as JSON."""


@tidy_when_killed()
def main(arguments: list[str]) -> None:
    options = parse(Options, "record", arguments)

    from diffusion_policy.evaluation.record import record_corrections, record_demonstrations, record_rollouts

    out = options.out.expanduser()
    if options.take_over and options.policy is None:
        raise SettingsError("--take-over corrects a running policy. Name it with --policy.")
    if options.policy is None or options.take_over:
        if options.only_successes:
            raise SettingsError("--only-successes is for a policy's own rollouts. Use it with --policy alone.")
        record = partial(record_corrections, options.policy) if options.policy else record_demonstrations
        added, total = record(out, episodes=options.episodes, seed=options.seed, env_kwargs=options.env_kwargs)
        print(f"Recorded {added} episodes. {out} holds {total}." if total else "Recorded nothing.")
        if total and options.policy:
            from diffusion_policy.training.run_folder import RunFolder

            data = RunFolder(Path(options.policy).expanduser()).data_names()
            unknown = None if data else ("DATASET", "the policy's demonstrations")
            print_next("train", "--init", options.policy, "--data", *(data or ["DATASET"]), out, placeholder=unknown)
        elif total:
            print_next("inspect", out)
        return
    record_rollouts(
        options.policy,
        options.out,
        episodes=options.episodes,
        seed=options.seed,
        only_successes=options.only_successes,
        env_kwargs=options.env_kwargs,
    )
    print(f"Recorded {options.episodes} rollouts of {options.policy} in {options.out}")
