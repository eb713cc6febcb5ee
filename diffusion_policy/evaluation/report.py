"""`report.html`: an evaluation's report as one file, with its pictures and videos embedded."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from diffusion_policy.evaluation.result import Result
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.evaluation.video import Video
from diffusion_policy.models.checkpoint import CURVES_FILE, RUN_CHECKPOINT
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.storage import write_bytes
from diffusion_policy.tasks.task import Benchmark, StartsPlotted, Task

REPORT_FILE = "report.html"
VIDEOS_PER_GROUP = 3


def write_report(
    folder: Path, result: Result, policy: Policy, task: Task, starts: np.ndarray, videos: list[Video]
) -> None:
    """Write the report of an evaluation in a simulator. `starts` holds each episode's first snapshot."""
    protocol = result.protocol
    start_map = Figure(figsize=(10, 4.6), layout="constrained")
    if isinstance(task, StartsPlotted):
        task.plot_starts(start_map, starts, np.array([episode.success for episode in result.episodes]))
    groups = {
        "Best": [video for video in videos if video.among_best][:VIDEOS_PER_GROUP],
        "Worst": [video for video in videos[::-1] if not video.among_best][:VIDEOS_PER_GROUP],
    }
    benchmark = protocol["simulator"] == "reference" and protocol["first_seed"] == REPORTING_SEEDS.start
    benchmark &= (protocol["latency"], protocol["blend"], protocol["candidates"]) == (0, 0, 1)
    write_page(
        folder,
        "rollouts.html.jinja",
        policy,
        protocol,
        task=task.name,
        result=result,
        published=task.published(policy.spec) if benchmark and isinstance(task, Benchmark) else [],
        learned_poses=about(policy).get("learned_poses"),
        distributions=png(_distributions(result)),
        start_map=png(start_map) if start_map.axes else None,
        films=[(title, video, video.path.read_bytes()) for title, group in groups.items() for video in group],
    )


def _distributions(result: Result) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    scores = figure.add_subplot(1, 1 if result.success_rate is None else 2, 1)
    values = np.array([episode.score for episode in result.episodes])
    low, high = values.min(), values.max()
    scores.hist(values, 40, range=(0, 1) if 0 <= low <= high <= 1 else None, color="#4c86b6", log=True)
    scores.set(title="Scores", xlabel="an episode's best reward", ylabel="episodes (log scale)")
    scores.set_ylim(0.7, max(12, 1.5 * len(values)))
    scores.yaxis.set_major_formatter("{x:g}")
    scores.yaxis.set_minor_formatter("")
    if result.success_rate is None:
        return figure
    lengths = figure.add_subplot(1, 2, 2)
    ends = np.sort([episode.length for episode in result.episodes if episode.success])
    fractions = np.arange(len(ends) + 1) / len(values)
    limit = result.protocol["max_steps"] / result.protocol.get("speed", 1)
    lengths.step([0, *ends, limit], [*fractions, fractions[-1]], where="post", color="#4c86b6")
    lengths.set(
        title="Lengths of successful episodes",
        xlabel="steps",
        ylabel="episodes finished",
        xlim=(0, 1.02 * limit),
        ylim=(-0.01, 1.02),
    )
    lengths.yaxis.set_major_formatter("{x:.0%}")
    lengths.grid(alpha=0.3)
    return figure


def run_folder(policy: Policy) -> Path | None:
    """The folder that would hold the policy's training curves and metrics."""
    home = policy.folder if isinstance(policy, TorchPolicy) else None
    return home.parent if home and home.name == RUN_CHECKPOINT else home


def write_page(folder: Path, template: str, policy: Policy, protocol: dict[str, Any], **content: Any) -> None:
    """Render `template` as the report in `folder`, adding the policy's name and its training curves."""
    home = run_folder(policy)
    curves = home / CURVES_FILE if home else None
    write_template(
        folder / REPORT_FILE,
        template,
        name=protocol["policy"] or (home.name if home else "Policy"),
        protocol=protocol,
        curves=curves.read_bytes() if curves and curves.is_file() else None,
        training=about(policy).get("training", {}),
        **content,
    )


def write_template(path: Path, template: str, **content: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"embedded": _embedded, "plain": _plain, "percent": "{:.1%}".format}
    write_bytes(path, environment.get_template(template).render(**content).encode(errors="replace"))


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
