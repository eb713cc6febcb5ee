"""The pictures that `inspect --out` draws: a contact sheet for each camera, the actions, and the episodes' lengths."""

import logging
import math
import re
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.layout import view_of
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.clouds import CLOUD_POINTS, thinned
from diffusion_policy.spec import SENSORS
from diffusion_policy.storage import atomic_file, make_folder

log = logging.getLogger(__name__)

EPISODES, MOMENTS = 6, 8
MOST_FLAGGED, FEWEST_USUAL = 10, 2
"""The pictures show at most `MOST_FLAGGED` flagged episodes, then at least `FEWEST_USUAL` unflagged to compare."""
FLAGGED_COLOUR = "#c62828"
MOST_DIMENSIONS = 32
OBLIQUE = np.array([[0.707, 0.707, 0], [-0.406, 0.406, 0.819], [0.579, -0.579, 0.574]])
"""The viewing axes for point clouds, one in each row: right, up, and towards the viewer."""


class _ShownEpisode(NamedTuple):
    label: str
    start: int
    stop: int
    flagged: bool


def _shown_episodes(source: EpisodeSource, flagged: Sequence[int]) -> list[_ShownEpisode]:
    """Choose the episodes to draw: the first few in `flagged`, then unflagged ones spaced evenly over the dataset."""
    spans = dict(zip(source.episode_numbers.tolist(), episode_spans(source.episode_ends).tolist(), strict=True))
    worst, usual = flagged[:MOST_FLAGGED], sorted(spans.keys() - set(flagged))
    if len(flagged) > len(worst):
        log.info("The pictures have the first %d of the %d flagged episodes. view shows any.", len(worst), len(flagged))
    count = min(len(usual), max(EPISODES - len(worst), FEWEST_USUAL))
    picks = np.linspace(0, len(usual) - 1, count).round().astype(int)
    return [
        _ShownEpisode(
            f"episode {number}" + " *" * (number in worst), spans[number][0], spans[number][1], number in worst
        )
        for number in (*worst, *(usual[pick] for pick in picks))
    ]


def write_pictures(source: EpisodeSource, action: str | None, folder: Path, flagged: Sequence[int]) -> list[Path]:
    """Draw a contact sheet for each camera, the actions and the episodes' lengths. Return the files' paths."""
    episodes = _shown_episodes(source, flagged)
    cameras = [name for name, column in source.columns.items() if column.kind in SENSORS]
    plots = {
        f"frames-{n}-{re.sub(r'[^A-Za-z0-9_]', '_', name)[:64]}": (_contact_sheet, name)
        for n, name in enumerate(cameras)
    }
    if action:
        plots["actions"] = (_plot_actions, action)
    make_folder(folder)
    with matplotlib.rc_context({"text.parse_math": False}):  # A column's name is text, even with dollar signs.
        figures = {"lengths": _plot_lengths(source)}
        for stem, (plot, name) in plots.items():
            try:
                figures[stem] = plot(source, name, episodes)
            except DataError:
                log.warning("There is no picture of %r, because it cannot be read.", name)
        for stem, figure in figures.items():
            with atomic_file(folder / f"{stem}.png") as unfinished:
                figure.savefig(unfinished, format="png", dpi=100)
    return [folder / f"{stem}.png" for stem in figures]


def _plot_lengths(source: EpisodeSource) -> Figure:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.hist(np.diff(source.episode_ends, prepend=0), bins=30)
    axes.set(title="Episode lengths", xlabel="steps", ylabel="episodes")
    axes.locator_params(axis="y", integer=True)
    return figure


def _contact_sheet(source: EpisodeSource, name: str, episodes: list[_ShownEpisode]) -> Figure:
    column, texts = source.columns[name], source.instructions()
    height, width = (1, 1) if column.kind == "points" else column.shape[:2]
    row_height = 1.4 * min(max(height / width, 0.4), 2) + 0.3
    figure = Figure(figsize=(1.5 * MOMENTS, row_height * len(episodes) + 0.4), layout="constrained")
    figure.suptitle(name + ", from above and aside" * (column.kind == "points") + _key_to_stars(episodes))
    grid = figure.subplots(len(episodes), MOMENTS, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    rows = [np.linspace(each.start, each.stop - 1, MOMENTS).round().astype(int) for each in episodes]
    frames = np.concatenate([source.read(name, row, row + 1) for row in np.ravel(rows)])
    {"depth": _show_depth, "points": _show_points}.get(column.kind, _show_images)(figure, grid.ravel().tolist(), frames)
    for cells, episode, own in zip(grid, episodes, rows, strict=True):
        task = textwrap.wrap(texts.distinct[texts.numbers[own[0]]], 24, max_lines=2) if texts else []
        colour = FLAGGED_COLOUR if episode.flagged else "black"
        cells[0].set_ylabel("\n".join([episode.label, *task]), fontsize=7 if task else None, color=colour)
        for cell, row in zip(cells, own, strict=True):
            cell.set_title(f"step {row - own[0]}", fontsize=8)
    return figure


def _key_to_stars(episodes: list[_ShownEpisode]) -> str:
    return " (* marks a flagged episode)" * any(each.flagged for each in episodes)


def _show_images(figure: Figure, cells: list[Axes], frames: np.ndarray) -> None:
    for cell, frame in zip(cells, frames, strict=True):
        cell.imshow(frame)


def _show_depth(figure: Figure, cells: list[Axes], frames: np.ndarray) -> None:
    near, far = np.quantile(frames[frames > 0], [0.005, 0.97]) if frames.any() else (1, 2)
    colours = matplotlib.colormaps["turbo_r"].with_extremes(bad="black")
    for cell, frame in zip(cells, frames, strict=True):
        shown = cell.imshow(np.ma.masked_equal(frame, 0), colours, "log", vmin=near, vmax=far, interpolation="nearest")
    ticks = np.geomspace(near, far, 4)
    bar = figure.colorbar(shown, ax=cells, shrink=0.8, ticks=ticks, format="{x:.3g}", label="holes are black")
    bar.minorticks_off()


def _show_points(figure: Figure, cells: list[Axes], clouds: np.ndarray) -> None:
    clouds = thinned(clouds, 2 * CLOUD_POINTS)
    if not len(every := clouds[clouds[..., :3].any(-1)]):
        return
    low, high = np.quantile(every[:, :3] @ OBLIQUE.T, [0.002, 0.998], axis=0)
    middle, reach = (low + high) / 2, 0.55 * (high - low)[:2].max() or 1
    darkest, span = every[:, -3:].min(), np.ptp(every[:, -3:]) or 1
    for cell, cloud in zip(cells, clouds, strict=True):
        points = cloud[cloud[:, :3].any(1)]
        points = points[np.argsort(points[:, :3] @ OBLIQUE[2])]  # The nearest points are drawn last.
        heights = matplotlib.colormaps["viridis"]((points[:, 2] - every[:, 2].min()) / (np.ptp(every[:, 2]) or 1))
        colours = ((points[:, 3:] - darkest) / span).clip(0, 1) if points.shape[1] > 3 else heights
        right, up = (points[:, :3] @ OBLIQUE[:2].T - middle[:2]).T
        cell.scatter(right, up, s=2, c=colours, linewidths=0)
        cell.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", facecolor="#7d8fa3")


def _plot_actions(source: EpisodeSource, name: str, episodes: list[_ShownEpisode]) -> Figure:
    view = view_of(source, name)
    selection, names = view.selection, view.feature.names
    size = selection.shape[0]
    shown = min(size, MOST_DIMENSIONS)
    columns = 1 if shown <= 4 else 2 if shown <= 16 else 4
    rows = math.ceil(shown / columns)
    figure = Figure(figsize=(max(10, 4 * columns), 1.9 * rows + 1), layout="constrained")
    title = name if shown == size else f"{name}: the first {shown} of {size} dimensions"
    figure.suptitle(title + _key_to_stars(episodes))
    values = {each: selection.take(partial(source.read, start=each.start, stop=each.stop)) for each in episodes}
    beside_flagged: dict[str, Any] = {"color": "0.7", "zorder": 1} if any(each.flagged for each in episodes) else {}
    for dimension in range(shown):
        label = names[dimension][:24] if names else f"dimension {dimension}"
        axes = figure.add_subplot(rows, columns, dimension + 1, ylabel=label)
        for episode, actions in values.items():
            style = {} if episode.flagged else beside_flagged
            axes.plot(actions[:, dimension], linewidth=1, label=episode.label, **style)
        if dimension >= shown - columns:
            axes.set_xlabel("step")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=EPISODES)
    return figure
