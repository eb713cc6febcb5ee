"""The plot and the page of an evaluation on recorded data."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from diffusion_policy.evaluation.on_data.data_result import DataResult
from diffusion_policy.evaluation.on_data.replay import Trace
from diffusion_policy.evaluation.pages import png, write_page
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.storage import write_bytes

MOST_DIMENSIONS = 16


def write_data_report(
    folder: Path,
    result: DataResult,
    protocol: dict[str, Any],
    policy: Policy,
    traces: list[Trace],
) -> None:
    names = result.names
    shown = np.sort(np.argsort(result.errors_by_dimension)[-MOST_DIMENSIONS:])
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 1.5 * len(shown) + 1.2), layout="constrained")
        grid = figure.subplots(len(shown), len(traces), squeeze=False, sharex="col")
        for column, (title, steps, recorded, predicted) in zip(grid.T, traces, strict=True):
            for axes, dimension in zip(column, shown, strict=True):
                axes.plot(steps.ravel(), recorded[..., dimension].ravel(), color="black", linewidth=1)
                axes.plot(steps.T, predicted[..., dimension].T, ".-", color="#d95f02", linewidth=1, markersize=2)
                axes.set_ylabel(names[dimension][:24], fontsize=8)
            column[0].set_title(title)
            column[-1].set_xlabel("step")
        figure.legend(grid[0, 0].lines[:2], ["recorded", "predicted chunks"], loc="outside lower center", ncols=2)
        if len(shown) < len(names):
            figure.suptitle(f"The {len(shown)} of {len(names)} dimensions with the largest errors")
        picture = png(figure)
    write_bytes(folder / "actions.png", picture)
    write_page(folder, "data.html.jinja", policy, protocol, result=result, actions=picture)
