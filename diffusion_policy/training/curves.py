"""A picture of a run's metrics."""

import math
from pathlib import Path
from typing import Any

from diffusion_policy.storage import atomic_file

Panels = dict[str, dict[str, str]]
"""A title -> the metrics under it, each with its label."""
IMITATION_PANELS = {
    "Held-out action error": {"action_error": "as recorded", "action_error_shuffled_images": "images shuffled"},
    "Rollouts on selection seeds, with 95% intervals": {"score": "score", "success_rate": "success"},
}
COLUMNS = 3
_INTERVALS = {"score": "score_interval", "success_rate": "success_interval"}


def practice_panels(*, by_success: bool, critic: bool) -> Panels:
    """Where success is what pays, the environment's own reward may well fall as episodes get shorter."""
    rewards = {"practice_total_reward": "in practice", "mean_total_reward": "on selection seeds"}
    return {
        "Success": {"practice_success": "in practice, exploring", "success_rate": "on selection seeds, 95% interval"},
        "Episode length, in steps": {"practice_length": "in practice", "mean_length": "on selection seeds"},
        "The environment's total reward": {} if by_success else rewards,
        "Value loss" if critic else "Training loss": {"loss": "squared error" if critic else "denoising"},
        "Predicted value": {"value": "mean over a batch"},
        "Policy lag, in updates": {"policy_lag": "from sending weights to getting episodes"},
    }


def plot_curves(records: list[dict[str, Any]], path: Path, wanted: Panels) -> None:
    present = {key for record in records for key, value in record.items() if value}
    panels = {title: series for title, series in wanted.items() if present & series.keys()}
    if not panels:
        return
    from matplotlib.figure import Figure  # Only now: its import would hold up the first update.

    rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
    figure = Figure(figsize=(4.6 * columns, 3.6 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False)
    for spare in grid.flat[len(panels) :]:
        spare.remove()
    for axes, (title, series) in zip(grid.flat, panels.items(), strict=False):
        for key, label in series.items():
            if points := [record for record in records if key in record]:
                steps = [point["step"] for point in points]
                axes.plot(steps, [point[key] for point in points], "o-" if len(points) < 20 else "-", label=label)
                if key in _INTERVALS:
                    low, high = zip(*(point[_INTERVALS[key]] for point in points), strict=True)
                    axes.vlines(steps, low, high, color=axes.lines[-1].get_color(), alpha=0.5)
        if "loss" in series:
            axes.set_yscale("log")
        else:
            values = [record[key] for record in records for key in series if key in record]
            axes.set_ylim(min(0, 1.1 * min(values)), 1.05 * max(*values, "success_rate" in series, 1e-9))
        axes.set(title=title, xlabel="updates")
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.3)
        axes.legend()
    with atomic_file(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
