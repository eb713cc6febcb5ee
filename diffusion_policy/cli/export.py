"""`diffusion-policy export`: write a policy as an ONNX graph, or as a folder for LeRobot."""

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
    """Export a policy for LeRobot, or as one ONNX graph that runs without torch and is checked against it."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """The policy: a run folder, a checkpoint folder, a Hub id or a bundled policy's name."""
    to: Literal["onnx", "lerobot"] = "onnx"
    """The format. lerobot writes a folder for LeRobot's --policy.path, from a checkpoint or an ONNX export."""
    out: Path | None = None
    """A new or empty folder for the export. By default, one is made under runs/."""
    sampler: SamplerName | None = None
    """The sampler to build into the graph. By default, the policy's own is used."""
    sampling_steps: int | None = None
    """The number of denoising steps for each action chunk. By default, the policy's own number is used."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "export", arguments)

    out = options.out or numbered_folder(Path("runs"), f"{options.to}-{Path(options.policy).name}")
    if options.to == "lerobot":
        from diffusion_policy.deploy.lerobot_files import write_folder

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
