"""A bench's page."""

from pathlib import Path

from diffusion_policy.bench.job import CHANGED, ENV_KWARGS
from diffusion_policy.bench.results import Bench
from diffusion_policy.bench.suites import ALL, SUITES, TIER_MEAN
from diffusion_policy.evaluation.pages import REPORT_FILE, write_template
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.tasks.arms import nudge
from diffusion_policy.tasks.arms.room import CHANGES


def write_page(bench: Bench, folder: Path) -> None:
    suite = SUITES[bench.plan.suite]
    reports = [f"{task}/{name}/{REPORT_FILE}" for task in suite.runs([*bench.tasks]) for name in ENV_KWARGS]
    write_template(
        folder / REPORT_FILE,
        "bench.html.jinja",
        name=suite.title,
        suite=suite,
        bench=bench,
        plan=bench.plan,
        overall=bench.means.get(TIER_MEAN if suite.one_policy else ALL),
        nudged=any(task.nudged for task in bench.tasks.values()),
        nudge=nudge,
        changes=CHANGES if any(task.changed for task in bench.tasks.values()) else {},
        changed_folders=CHANGED,
        reporting=bench.plan.first_seed in REPORTING_SEEDS,
        cpus=sorted({task.cpu for task in bench.tasks.values()}),
        reports={path for path in reports if (folder / path).exists()},
    )
