"""`diffusion-policy eval`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro

from diffusion_policy.cli.parsing import JsonObject, parse, typed_flags
from diffusion_policy.configs import SamplerName
from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.storage import numbered_folder


@dataclass(frozen=True)
class Options:
    """Score a policy in its environment, with 95% intervals and videos, or against recorded actions."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """A run folder, a checkpoint folder, an ONNX export, ws://HOST:PORT, or a bundled name."""
    episodes: int = 100
    """How many seeds to play, once each."""
    seed: int = REPORTING_SEEDS.start
    """The first seed. To choose between policies use 50000, and keep the default for the figure that you report."""
    out: Path | None = None
    """A new or empty folder for the results. By default a new one in the run folder, or under runs."""
    videos: int = 4
    """Film this many episodes: half the best, half the worst."""
    sim: Literal["reference", "fast"] = "reference"
    """The reference simulator, for figures that you report, or the compiled one."""
    env: str | None = None
    """A task's name, a Gymnasium id or pettingzoo:ID. By default, the policy's own."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Arguments of the environment as JSON, laid over those of training."""
    env_keys: JsonObject = field(default_factory=dict)
    """Where each feature is in the environment's observation, as JSON: {"img": "pixels"}."""
    instruction: str | None = None
    """For a policy of several tasks: what to do, in place of what the environment or the dataset says."""
    data: tuple[str, ...] | None = None
    """In place of rollouts, judge the policy on the episodes of these datasets that training did not see."""
    instructions: tuple[str, ...] = ()
    """With --data, what the robot does in each dataset, as in train."""
    windows: int = 256
    """With --data, the most windows to measure."""
    skip_episodes: str | None = None
    """With --data, leave these episodes out, such as 0-9,20. The numbers of each dataset run on from the last."""
    sampler: SamplerName | None = None
    """By default, the policy's own. Flow policies use euler; the others take ddpm or ddim."""
    sampling_steps: int | None = None
    """Denoising steps a chunk."""
    speed: float = 1.0
    """Move at this share of the demonstrated speed, as a controller would. The step limit grows to match."""
    action_horizon: int | None = None
    """Plan again after this many steps, if that is to be sooner than in training."""
    latency: int = 0
    """Each plan arrives this many steps after its observation, while the old chunk goes on."""
    skip_stale: bool = True
    """Drop the actions that the latency has made stale."""
    blend: int = 0
    """Close the gap between the old chunk and the new one over this many steps."""
    candidates: int = 1
    """Draw this many chunks, and keep the one nearest to what is left of the old one."""
    batch_size: int = 128
    """Episodes that run side by side. It changes neither their starts nor their noise."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "eval", arguments)
    for name in ("data", "instructions"):
        if typed_flags(arguments).count(name) > 1:
            raise SettingsError(f"--{name} is given twice, and only the last would count. Write --{name} A B.")

    from diffusion_policy.evaluation.evaluate import evaluate
    from diffusion_policy.evaluation.offline.evaluate import evaluate_on_data
    from diffusion_policy.tasks.catalogue import task_class
    from diffusion_policy.training.run_folder import RunFolder

    path = Path(options.policy)
    in_run = RunFolder(path).settings_file.is_file()
    out = options.out or (
        numbered_folder(path, "eval")
        if in_run
        else numbered_folder(Path("runs"), f"eval-{path.name}".replace(":", "-"))
    )
    flags = vars(replace(options, out=out))
    data, windows = flags.pop("data"), flags.pop("windows")
    if (skipped := flags.pop("skip_episodes")) and data is None:
        raise SettingsError("--skip-episodes is for a dataset. Add --data, or leave it out.")
    if (told := flags.pop("instructions")) and data is None:
        raise SettingsError("--instructions is for datasets. Add --data, or give one text with --instruction.")
    if data is not None:
        both = ("policy", "out", "instruction", "sampler", "sampling_steps", "device")
        shared = {name: flags.pop(name) for name in both}
        if unused := [name for name, value in flags.items() if value != getattr(Options(""), name)]:
            raise SettingsError(
                f"--data plays no episodes, so --{unused[0].replace('_', '-')} has no effect. Leave one out."
            )
        print(evaluate_on_data(data=data, windows=windows, skip_episodes=skipped, instructions=told, **shared))
        print(f"Results: {out / 'eval.json'}\nPlots: {out / 'actions.png'}\nReport: {out / 'report.html'}")
        return
    result = evaluate(**flags)
    rewarded = task_class(result.protocol["env"]).practice_reward == "env"
    print(f"{options.policy}: {result}" + f", total reward {result.mean_total_reward:.4g}" * rewarded)
    for task, figures in result.by_task.items():
        print(f"  {task!r}: {figures}")
    if result.smoothness.jump is not None and result.smoothness.step is not None:
        print(
            f"Actions jump by {result.smoothness.jump:.3g} between chunks, and {result.smoothness.step:.3g} within one."
        )
    print(f"Results: {out / 'eval.json'}")
    print(f"Report: {out / 'report.html'}")
    if result.videos:
        print(f"Videos: {result.videos[0].parent}")
