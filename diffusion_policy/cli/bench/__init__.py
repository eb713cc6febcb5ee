"""`diffusion-policy bench`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import parse
from diffusion_policy.errors import UserError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS


@dataclass(frozen=True)
class Options:
    """Train and score each task of a suite of simulated arms. The same command goes on where it stopped."""

    suite: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SUITE")]
    """metaworld or its -joints, -depth, -points and -mt50; robomimic, robomimic-cameras, aloha or aloha-human."""
    tasks: tuple[str, ...] = ()
    """Tasks, or groups: easy, medium, hard, very-hard, not-easy, tuning, not-tuning. By default all."""
    data: Path | None = None
    """For robomimic, Square's HDF5 file. For aloha-human, the folder of both datasets, or lerobot for the Hub."""
    out: Path | None = None
    """The bench's folder. By default runs/bench-SUITE."""
    minutes: float | None = None
    """Wall-clock time to train each task. By default the suite's."""
    threads: int | None = None
    """Cores for each task. By default the suite's."""
    episodes: int | None = None
    """Episodes to score each task on. By default the suite's."""
    nudged: bool = False
    """Also score each policy with its cameras nudged, other light and sensor noise. It can be added later."""
    changed: bool = False
    """Also score each policy with the camera moved, with clutter, on another table, in other light, and with all."""
    practice: float | None = None
    """Then let each policy practise for this many minutes, and score it again. It can be added later."""
    first_seed: int = REPORTING_SEEDS.start
    """The first episode's seed. To choose between settings use 50000."""
    seed: int = 0
    """The seed of each training run."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N. The tasks that run side by side share it."""
    config: Path | None = None
    """A TOML file with other flags of train, to measure a change of recipe."""
    jobs: int | None = None
    """Tasks that run side by side. By default as many as there are cores for."""
    address: str | None = None
    """Run the tasks on the Ray cluster whose head is at HOST:PORT."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "bench", arguments)

    from diffusion_policy.cli.bench.run import BENCH_FILE, run_bench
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
        raise UserError(f"{', '.join(bench.failures)} failed. Put right what is said above, and run the command again.")
