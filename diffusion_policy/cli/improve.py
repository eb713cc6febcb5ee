"""`diffusion-policy improve`: improve a policy by reinforcement learning in its simulator."""

from dataclasses import dataclass, fields
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import RunOptions, parse, print_next, typed_flags
from diffusion_policy.rl.settings import PracticeSettings


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions, PracticeSettings):
    """Improve a policy by reinforcement learning in its simulator, keeping the best version on the selection seeds."""

    policy: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")] = None
    """The policy to start from: a run folder, a checkpoint folder or a bundled policy's name."""


def main(arguments: list[str]) -> None:
    automatic: dict = {"algo": None}  # The policy and its task decide, so the help names no default.
    options, typed = parse(Options, "improve", arguments, default=Options(**automatic)), typed_flags(arguments)
    changes = {entry.name: getattr(options, entry.name) for entry in fields(PracticeSettings) if entry.name in typed}

    from diffusion_policy.rl.practise import practise

    run = practise(options.policy, out=options.out, resume=options.resume, **changes)
    played, steps = (run.policy.config.training[name] for name in ("practice_episodes", "simulator_steps"))
    print(
        f"Practised {played:,} episodes of {steps:,} steps in all, with {run.steps:,} updates. The checkpoint, metrics "
        f"and curves are in {run.out}"
    )
    print_next("eval", run.out)
