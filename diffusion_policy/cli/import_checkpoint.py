"""`diffusion-policy import-checkpoint`: convert a diffusion policy that LeRobot or the authors' notebooks trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy import kinds
from diffusion_policy.cli.parsing import parse, print_next, typed_flags
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.storage import numbered_folder, require_unused

NOTEBOOK_FLAGS = ("pred_horizon", "action_horizon", "diffusion_steps")


@dataclass(frozen=True)
class Options:
    """Turn a diffusion policy from LeRobot or the authors' notebooks into a checkpoint. Only tensors are loaded."""

    file: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """The policy: a LeRobot folder or Hub id, or a notebook's state dict as torch.save wrote it."""
    data: str | None = None
    """The policy's training dataset. A notebook's file needs it for the normalisation statistics. A LeRobot policy
    takes the joints' names, the frame rate and the limits for the safety guards from it."""
    out: Path | None = None
    """A new or empty folder for the checkpoint. By default, one is made under runs/."""
    pred_horizon: int = 16
    """For a notebook's file, the number of actions that the policy was trained to predict."""
    diffusion_steps: int = 100
    """For a notebook's file, the number of diffusion steps that the policy was trained with."""
    action_horizon: int = 8
    """For a notebook's file, the number of actions to execute from each chunk."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "import-checkpoint", arguments)

    from diffusion_policy.deploy.lerobot_files import find_saved
    from diffusion_policy.deploy.lerobot_import import import_lerobot

    file = Path(options.file).expanduser()
    out = options.out.expanduser() if options.out else numbered_folder(Path("runs"), f"imported-{file.stem}")
    require_unused(out)
    if folder := find_saved(options.file):
        if typed := [name for name in NOTEBOOK_FLAGS if name in typed_flags(arguments)]:
            raise SettingsError(f"LeRobot's config decides --{typed[0].replace('_', '-')}. Leave it out.")
        config, origin = import_lerobot(folder, options.file, options.data, out), "LeRobot's"
    elif not file.exists():
        raise CheckpointError(f"There is no file {file}. Give LeRobot's folder or Hub id, or a notebook's state dict.")
    elif options.data is None:
        raise SettingsError(f"{file} holds no scaling. Give the dataset that it was trained on with --data.")
    else:
        settings = {name: getattr(options, name) for name in NOTEBOOK_FLAGS}
        config = kinds.find("importers", "notebooks")(file, options.data, out, **settings)
        origin = f"the {'image' if config.spec.images else 'state'} notebook's"
    print(f"Imported {origin} policy into {out}")
    data = [] if config.environment else ["--data", options.data or "DATASET"]
    unknown = ("DATASET", "its demonstrations") if data and not options.data else None
    print_next("eval", out, *data, placeholder=unknown)
