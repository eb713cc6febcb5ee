"""`diffusion-policy export`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from diffusion_policy.cli.parsing import parse, print_next
from diffusion_policy.configs import SamplerName
from diffusion_policy.storage import numbered_folder


@dataclass(frozen=True)
class Options:
    """Write a policy as one ONNX graph, which runs without torch and is checked against it, or for LeRobot."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """A run folder, a checkpoint folder, a Hub id or a bundled name."""
    to: Literal["onnx", "lerobot"] = "onnx"
    """lerobot writes the folder that LeRobot's --policy.path takes, of a checkpoint or an ONNX export."""
    out: Path | None = None
    """A new or empty folder. By default a new one under runs."""
    sampler: SamplerName | None = None
    """By default, the policy's own. The graph keeps it."""
    sampling_steps: int | None = None
    """Denoising steps a chunk."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "export", arguments)

    out = options.out or numbered_folder(Path("runs"), f"{options.to}-{Path(options.policy).name}")
    if options.to == "lerobot":
        from diffusion_policy.deploy.export import write_folder

        spec = write_folder(options.policy, out := out.expanduser(), options.sampler, options.sampling_steps)
        words = [
            "lerobot-rollout",
            f"--policy.path={out}",
            *[f"--fps={spec.control_hz or 0:g}"] * bool(spec.control_hz),
        ]
        print(f"Exported to {out}. LeRobot needs the plugin: see docs/lerobot.md.")
        print("Next:", shlex.join(words), "--robot.type=...")
        return

    from diffusion_policy.deploy.export import export

    done = export(options.policy, out, sampler=options.sampler, sampling_steps=options.sampling_steps)
    print(f"Exported to {done.out}. It differs from torch by {done.error:.1g} of the action range.")
    print_next("serve", done.out)
