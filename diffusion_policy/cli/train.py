"""`diffusion-policy train`: train a policy on demonstrations."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path

from diffusion_policy.cli.parsing import Assignments, RunOptions, parse, print_next, typed_flags
from diffusion_policy.errors import SettingsError
from diffusion_policy.training.recipes.presets import AUTOMATIC, PRESETS, preset_values
from diffusion_policy.training.recipes.settings import LISTS, Settings


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions, Settings):
    config: Path | None = None
    """A TOML file with any of these flags as its keys. Flags on the command line override it."""
    set: Assignments = field(default_factory=dict)
    """Set a model field that has no flag, such as denoiser.layers=4 'denoiser.widths=[64,128]' encoder.keypoints=32."""


def main(arguments: list[str]) -> None:
    early = argparse.ArgumentParser("diffusion-policy train", add_help=False, allow_abbrev=False)
    early.add_argument("--preset")
    named = early.parse_known_args(arguments)[0].preset
    preset = preset_values(named or "arm")
    description = (
        f"Train a policy on demonstrations. Presets: {', '.join(PRESETS)}. The default preset is arm, except that "
        "Push-T's data gets fast and a ResNet encoder gets camera. A flag whose default is None is chosen "
        "automatically: it starts from the preset's value and is fitted to the data. For example, the budget and the "
        "network's size depend on the number of episodes. The log reports each such choice. "
        + "--preset NAME --help shows another preset. " * (not named)
        + f"This preset starts from {', '.join(f'{name}={value}' for name, value in preset.items())}."
    )
    automatic = [entry for entry in fields(Settings) if entry.name in AUTOMATIC]
    shown: dict = {
        entry.name: preset.get(entry.name, entry.default) if entry.type is bool else None for entry in automatic
    }
    options = parse(Options, "train", arguments, default=Options(**shown), description=description)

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
    # An environment knows nothing of --instructions, and only rollouts have shown that it gives an instruction at all.
    needs_data = run.policy.spec.instructions and (settings.instructions or not settings.rollouts)
    print_next("eval", run.out, *([] if run.policy.config.environment and not needs_data else _data_flags(settings)))


def _data_flags(settings: Settings) -> list[str]:
    """Return the `eval` flags that select this run's episodes. Without them, skipped episodes count as held out."""
    from diffusion_policy.datasets.subset import as_ranges, chosen_episodes
    from diffusion_policy.tasks.named_data import open_several

    skipped = settings.skip_episodes
    if settings.episodes:
        with ExitStack() as stack:
            whole = open_several(settings.data, stack)
            (chosen,) = chosen_episodes([whole], settings.episodes, skipped)
            skipped = as_ranges({*whole.episode_numbers.tolist()} - {*chosen.episode_numbers.tolist()})
    flags = ["--data", *settings.data]
    flags += ["--instructions", *settings.instructions] if settings.instructions else []
    return flags + (["--skip-episodes", skipped] if skipped else [])
