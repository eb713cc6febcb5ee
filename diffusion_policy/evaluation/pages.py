"""`report.html`: one file, with its pictures and videos inside."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from diffusion_policy.policy.checkpoint import CURVES_FILE, RUN_CHECKPOINT
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.storage import write_bytes

REPORT_FILE = "report.html"


def run_folder(policy: Policy) -> Path | None:
    """Where a checkpoint's curves and metrics would lie."""
    home = policy.folder if isinstance(policy, TorchPolicy) else None
    return home.parent if home and home.name == RUN_CHECKPOINT else home


def write_page(folder: Path, template: str, policy: Policy, protocol: dict[str, Any], **content: Any) -> None:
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
