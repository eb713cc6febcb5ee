"""`diffusion-policy eval`: score a policy by rollouts, or against a dataset's recorded actions."""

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
    """The policy: a run folder, a checkpoint folder, an ONNX export, ws://HOST:PORT, or a bundled policy's name."""
    episodes: int = 100
    """The number of episodes to play. Each has a seed of its own."""
    seed: int = REPORTING_SEEDS.start
    """The first episode's seed. Use 50000 to choose between policies, and the default for a figure that you report."""
    out: Path | None = None
    """A new or empty folder for the results. By default, one is made in the run folder, or under runs/."""
    videos: int = 4
    """Save videos of this many episodes. Half are the best episodes, and half the worst."""
    sim: Literal["reference", "fast"] = "reference"
    """Which simulator to use: the reference, for figures that you report, or Push-T's faster compiled one."""
    env: str | None = None
    """The environment: a task's name, a Gymnasium id or pettingzoo:ID. By default, the policy's own is used."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Keyword arguments for the environment, as JSON. They override those used in training."""
    env_keys: JsonObject = field(default_factory=dict)
    """A JSON map from the policy's features to the environment's observation keys, such as {"img": "pixels"}."""
    instruction: str | None = None
    """The instruction for a multi-task policy. It replaces the one that the environment or the dataset gives."""
    data: tuple[str, ...] | None = None
    """Play no episodes, and measure the action error on the episodes of these datasets that training did not see."""
    instructions: tuple[str, ...] = ()
    """With --data, one instruction for each dataset, as in train."""
    windows: int = 256
    """With --data, measure at most this many windows. A window is one observation history and its action chunk."""
    skip_episodes: str | None = None
    """With --data, leave out these episodes, such as 0-9,20. Numbering continues from one dataset to the next."""
    sampler: SamplerName | None = None
    """The sampler: euler for a flow policy, and ddpm or ddim for the others. By default, the policy's own is used."""
    sampling_steps: int | None = None
    """The number of denoising steps for each action chunk. By default, the policy's own number is used."""
    speed: float = 1.0
    """Move at this fraction of the demonstrated speed, as a controller would. The step limit grows to match."""
    action_horizon: int | None = None
    """Predict a new chunk after this many steps. Use it to replan sooner than the policy was trained to."""
    latency: int = 0
    """Simulate latency: each chunk arrives this many steps after its observation, while the old chunk goes on."""
    skip_stale: bool = True
    """Drop the first actions of a new chunk if, because of the latency, their time has already passed."""
    blend: int = 0
    """Blend from the old chunk into the new one over this many steps."""
    candidates: int = 1
    """Sample this many candidate chunks, and execute the one nearest to the unexecuted part of the previous chunk."""
    batch_size: int = 128
    """The number of episodes that run in parallel. It changes neither their starts nor their sampling noise."""
    device: str = "auto"
    """The device that runs the policy: auto, cpu, mps, cuda or cuda:N."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "eval", arguments)
    for name in ("data", "instructions"):
        if typed_flags(arguments).count(name) > 1:
            raise SettingsError(f"--{name} is given twice, and only the last would count. Write --{name} A B.")

    from diffusion_policy.evaluation.evaluate import evaluate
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
    if (instructions := flags.pop("instructions")) and data is None:
        raise SettingsError("--instructions is for datasets. Add --data, or give one text with --instruction.")
    if data is not None:
        from diffusion_policy.evaluation.offline.evaluate import evaluate_on_data

        both = ("policy", "out", "instruction", "sampler", "sampling_steps", "device")
        shared = {name: flags.pop(name) for name in both}
        if unused := [name for name, value in flags.items() if value != getattr(Options(""), name)]:
            raise SettingsError(
                f"--data plays no episodes, so --{unused[0].replace('_', '-')} has no effect. Leave one out."
            )
        print(evaluate_on_data(data=data, windows=windows, skip_episodes=skipped, instructions=instructions, **shared))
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
