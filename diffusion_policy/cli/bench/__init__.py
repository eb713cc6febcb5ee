"""`diffusion-policy bench`: train and score a policy for each task of a benchmark suite."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import parse
from diffusion_policy.errors import UserError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS


@dataclass(frozen=True)
class Options:
    """Train and score each task of a suite of simulated arms. Run the same command again to resume after a stop."""

    suite: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SUITE")]
    """One of metaworld, metaworld-{joints,depth,points,mt50}, robomimic, robomimic-cameras, aloha or aloha-human."""
    tasks: tuple[str, ...] = ()
    """Run only these tasks, or these groups of tasks: easy, medium, hard, very-hard, not-easy, tuning, not-tuning."""
    data: Path | None = None
    """For robomimic, Square's HDF5 file. For aloha-human, the folder of both datasets, or lerobot to download them."""
    out: Path | None = None
    """The folder for the runs and the results. The default is runs/bench-SUITE."""
    minutes: float | None = None
    """The wall-clock minutes to train on each task. Each suite has its own default."""
    threads: int | None = None
    """The number of CPU cores for each task. Each suite has its own default."""
    episodes: int | None = None
    """The number of episodes to score each task on. Each suite has its own default."""
    nudged: bool = False
    """Also score each policy with slightly moved cameras, changed brightness and sensor noise. This flag can be added
    when a finished bench is run again."""
    changed: bool = False
    """Also score each policy with a moved camera, clutter, a recoloured table, changed light, and all four at once."""
    practice: float | None = None
    """After scoring, improve each policy by reinforcement learning for this many minutes, and score it again. This flag
    can be added when a finished bench is run again."""
    first_seed: int = REPORTING_SEEDS.start
    """The first evaluation episode's seed. Use 50000 to choose between settings."""
    seed: int = 0
    """The seed of each training run."""
    device: str = "auto"
    """The device, which parallel tasks share: auto, cpu, mps, cuda or cuda:N."""
    config: Path | None = None
    """A TOML file with further flags of train, to measure the effect of a change to the recipe."""
    jobs: int | None = None
    """The number of tasks to run in parallel. The default is as many as there are cores for."""
    address: str | None = None
    """Run the tasks on the Ray cluster whose head is at HOST:PORT."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "bench", arguments)

    from diffusion_policy.cli.bench.results import BENCH_FILE
    from diffusion_policy.cli.bench.run import run_bench
    from diffusion_policy.evaluation.report import REPORT_FILE

    out = (options.out or Path("runs", f"bench-{options.suite}")).expanduser()
    bench = run_bench(**vars(replace(options, out=out)))
    for group, mean in bench.means.items():
        nudged = f", nudged {mean.nudged}" if mean.nudged else ""
        reworded = f", reworded {mean.reworded}" if mean.reworded else ""
        print(f"{group}, {mean.tasks_done} of {mean.tasks_in_group} tasks: success {mean.ours}{nudged}{reworded}")
        for change, rate in mean.changed.items():
            print(f"  {change:<10}  {rate}, {100 * (rate.success_rate - mean.ours.success_rate):+.1f} points")
    for name, found in bench.practice.items():
        print(f"{name}, after practice: {found.after}, from {found.before.success_rate:.1%}")
    print(f"Results: {out / BENCH_FILE}\nReport: {out / REPORT_FILE}")
    if bench.failures:
        raise UserError(f"{', '.join(bench.failures)} failed. Fix the errors above, and run the command again.")
