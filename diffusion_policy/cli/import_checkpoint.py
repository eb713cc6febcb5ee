"""`diffusion-policy import-checkpoint`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy import kinds
from diffusion_policy.cli.parsing import parse, print_next, typed_flags
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.storage import numbered_folder, require_unused

UNSTORED = ("pred_horizon", "action_horizon", "diffusion_steps")


@dataclass(frozen=True)
class Options:
    """Turn a diffusion policy of LeRobot's, or of the authors' notebooks, into ours. Only tensors are loaded."""

    file: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """LeRobot's folder or Hub id, or a notebook's state dict as torch.save wrote it."""
    data: str | None = None
    """The dataset that it was trained on. A notebook's file needs its scaling; LeRobot's gains names and guards."""
    out: Path | None = None
    """A new or empty folder. By default a new one under runs."""
    pred_horizon: int = 16
    """As in the notebook that trained it."""
    diffusion_steps: int = 100
    """As in the notebook that trained it."""
    action_horizon: int = 8
    """As in the notebook that trained it."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "import-checkpoint", arguments)

    from diffusion_policy.deploy.lerobot_files import find_saved
    from diffusion_policy.deploy.lerobot_import import import_lerobot

    file = Path(options.file).expanduser()
    out = options.out.expanduser() if options.out else numbered_folder(Path("runs"), f"imported-{file.stem}")
    require_unused(out)
    if folder := find_saved(options.file):
        if typed := [name for name in UNSTORED if name in typed_flags(arguments)]:
            raise SettingsError(f"LeRobot's config decides --{typed[0].replace('_', '-')}. Leave it out.")
        config, origin = import_lerobot(folder, options.file, options.data, out), "LeRobot's"
    elif not file.exists():
        raise CheckpointError(f"There is no file {file}. Give LeRobot's folder or Hub id, or a notebook's state dict.")
    elif options.data is None:
        raise SettingsError(f"{file} holds no scaling. Give the dataset that it was trained on with --data.")
    else:
        unstored = {name: getattr(options, name) for name in UNSTORED}
        config = kinds.find("importers", "notebooks")(file, options.data, out, **unstored)
        origin = f"the {'image' if config.spec.images else 'state'} notebook's"
    print(f"Imported {origin} policy into {out}")
    data = [] if config.environment else ["--data", options.data or "DATASET"]
    unknown = ("DATASET", "its demonstrations") if data and not options.data else None
    print_next("eval", out, *data, placeholder=unknown)
