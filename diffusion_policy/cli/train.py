"""`diffusion-policy train`."""

import argparse
import os
import shlex
from dataclasses import dataclass, field, fields
from pathlib import Path

from diffusion_policy.cli.parsing import JsonObject, parse, typed_flags
from diffusion_policy.errors import SettingsError
from diffusion_policy.training.presets import PRESETS, preset_settings
from diffusion_policy.training.settings import LISTS, Settings


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    out: Path | None = None
    """The run folder, new or empty. By default a new one under runs."""
    config: Path | None = None
    """A TOML file with any of these flags as its keys. Flags on the command line win."""
    resume: bool = False
    """Go on with the run in --out. It needs no other flag."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Arguments of the environment, as JSON."""
    env_keys: JsonObject = field(default_factory=dict)
    """Where each feature is in the environment's observation, as JSON: {"img": "pixels"}."""

    def __post_init__(self) -> None:
        """Checked later, once the flags have been laid over the preset or the resumed run."""


def main(arguments: list[str]) -> None:
    early = argparse.ArgumentParser("diffusion-policy train", add_help=False, allow_abbrev=False)
    early.add_argument("--preset", default="fast")
    preset = preset_settings(early.parse_known_args(arguments)[0].preset)
    description = f"Train a policy on demonstrations. Presets: {', '.join(PRESETS)}. Defaults are {preset.preset}'s."
    options = parse(Options, "train", arguments, default=Options(**vars(preset)), description=description)

    # Only typed flags count as changes: a typed budget replaces the preset's, and a resumed run keeps its own.
    typed = typed_flags(arguments)
    for name in LISTS:
        if typed.count(name) > 1:
            raise SettingsError(f"--{name} is given twice, and only the last would count. Write --{name} A B.")
    changes = {entry.name: getattr(options, entry.name) for entry in fields(Settings) if entry.name in typed}

    from diffusion_policy.training.run_folder import RunFolder
    from diffusion_policy.training.train import train

    run = train(out=options.out, resume=options.resume, config=options.config, **changes)
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"Trained for {run.steps:,} updates. The checkpoint, metrics and curves are in {run.out}")
    settings, _ = RunFolder(run.out).read_settings(Settings, "train")
    data = [] if run.policy.config.environment else ["--data", settings.data[-1]]
    print("Next:", shlex.join(["diffusion-policy", "eval", str(run.out), *data]))
