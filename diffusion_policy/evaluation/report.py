"""`report.html`: an evaluation as one file, with its pictures and videos inside."""

import base64
import io
import json
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from diffusion_policy.evaluation.highlights import Film
from diffusion_policy.evaluation.result import Result
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS
from diffusion_policy.policy.checkpoint import CURVES_FILE, RUN_CHECKPOINT
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.storage import write_bytes
from diffusion_policy.tasks.task import Task

REPORT_FILE = "report.html"
FILMS_A_GROUP = 3


def write_report(
    folder: Path, result: Result, policy: Policy, task: Task, starts: np.ndarray, films: list[Film]
) -> None:
    protocol = result.protocol
    start_map = Figure(figsize=(10, 4.6), layout="constrained")
    task.plot_starts(start_map, starts, np.array([episode.success for episode in result.episodes]))
    groups = {
        "Best": [film for film in films if film.among_best][:FILMS_A_GROUP],
        "Worst": [film for film in films[::-1] if not film.among_best][:FILMS_A_GROUP],
    }
    benchmark = protocol["simulator"] == "reference" and protocol["first_seed"] == REPORTING_SEEDS.start
    checkpoint = policy.folder if isinstance(policy, TorchPolicy) else None
    if checkpoint and checkpoint.name == RUN_CHECKPOINT:
        checkpoint = checkpoint.parent
    curves = checkpoint / CURVES_FILE if checkpoint else None

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"embedded": _embedded, "plain": _plain}
    page = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8")).render(
        name=protocol["policy"] or (checkpoint.name if checkpoint else "Policy"),
        task=task.name,
        result=result,
        published=task.published(policy.spec) if benchmark else [],
        learned_poses=isinstance(policy, TorchPolicy) and policy.network.locator is not None,
        distributions=_png(_distributions(result)),
        start_map=_png(start_map),
        films=[(title, film, film.path.read_bytes()) for title, group in groups.items() for film in group],
        curves=curves.read_bytes() if curves and curves.is_file() else None,
        training=policy.config.training if isinstance(policy, TorchPolicy) else {},
    )
    write_bytes(folder / REPORT_FILE, page.encode(errors="replace"))


def _distributions(result: Result) -> Figure:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    scores, lengths = figure.subplots(1, 2)
    values = np.array([episode.score for episode in result.episodes])
    scores.hist(values, np.linspace(min(0, values.min()), max(1, values.max()), 41), color="#4c86b6", log=True)
    scores.set(title="Scores", xlabel="an episode's best reward", ylabel="episodes (log scale)")
    scores.set_ylim(0.7, max(12, 1.5 * len(values)))
    scores.yaxis.set_major_formatter("{x:g}")
    scores.yaxis.set_minor_formatter("")
    ends = np.sort([episode.length for episode in result.episodes if episode.success])
    shares, limit = np.arange(len(ends) + 1) / len(values), result.protocol["max_steps"]
    lengths.step([0, *ends, limit], [*shares, shares[-1]], where="post", color="#4c86b6")
    lengths.set(
        title="Time to succeed", xlabel="steps", ylabel="episodes finished", xlim=(0, limit), ylim=(-0.01, 1.02)
    )
    lengths.yaxis.set_major_formatter("{x:.0%}")
    lengths.grid(alpha=0.3)
    return figure


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
