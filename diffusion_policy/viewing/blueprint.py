"""The window's layout: cameras and crops on the left, with the events below them, and the plots on the right."""

import math

import rerun.blueprint as rrb

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.zarr.trials import TrialSource
from diffusion_policy.spec import SENSORS
from diffusion_policy.viewing.joints import Joint, plotted_vectors
from diffusion_policy.viewing.recording import path_of

PLOTS_A_TAB = 14
UNKNOWN_FPS = 10


def blueprint_for(
    source: EpisodeSource, joints: list[Joint], crops: list[tuple[str, str]], *, events: bool
) -> rrb.Blueprint:
    """`crops` holds the column and the title of each."""
    trials = isinstance(source, TrialSource)
    rows: list[tuple[rrb.View | rrb.Container, float]] = []
    if cameras := [_camera(source, key) for key, column in source.columns.items() if column.kind in SENSORS]:
        rows.append((rrb.Grid(contents=cameras, name="cameras"), 6))
    if crops:
        several = len({key for key, _ in crops}) > 1
        views = [
            rrb.Spatial2DView(origin=path_of(("crops", key, title)), name=title + f" of {key}" * several)
            for key, title in crops
        ]
        rows.append(
            (rrb.Grid(contents=views, grid_columns=min(len(crops), 4), name="crops"), 2 * math.ceil(len(crops) / 4))
        )
    if trials:
        rows.append((rrb.StateTimelineView(origin="controller", name="controller"), 1.3))
    if events:
        text = rrb.TextLogColumns(text_log_columns=["loglevel", "body"])
        rows.append((rrb.TextLogView(origin="events", name="events", columns=text), 2))
    columns: list[rrb.Container] = []
    if rows:
        columns.append(rrb.Vertical(contents=[each for each, _ in rows], row_shares=[share for _, share in rows]))
    if tabs := _joint_tabs(joints) + _vector_tabs(source):
        columns.append(rrb.Tabs(contents=tabs, active_tab=0))
    # A trial's steps are not evenly spaced in time: the robot may have run slowly, paused or waited for a plan.
    clock = rrb.TimePanel(
        state="collapsed", timeline="time" if trials else "step", fps=source.fps or UNKNOWN_FPS, loop_mode="all"
    )
    return rrb.Blueprint(
        rrb.Horizontal(contents=columns), clock, rrb.SelectionPanel(state="collapsed"), auto_views=False
    )


def _camera(source: EpisodeSource, key: str) -> rrb.View:
    column, origin = source.columns[key], path_of(("cameras", key))
    if column.kind == "points":
        return rrb.Spatial3DView(origin=origin, name=key)
    # With bounds of its own, the picture does not shrink when a planned path leaves it.
    bounds = rrb.VisualBounds2D(x_range=[0, column.shape[1]], y_range=[0, column.shape[0]])
    return rrb.Spatial2DView(origin=origin, name=key, visual_bounds=bounds)


def _joint_tabs(joints: list[Joint]) -> list[rrb.Container]:
    """A legend would cover most of a small plot, so only a tab's first has one."""
    tabs: list[rrb.Container] = []
    count = math.ceil(len(joints) / PLOTS_A_TAB)
    for tab in range(count):
        entries = range(tab * len(joints) // count, (tab + 1) * len(joints) // count)
        plots = [_plot(("joints", str(entry)), joints[entry].name, legend=entry == entries[0]) for entry in entries]
        name = "joints" + f" {entries[0]}-{entries[-1]}" * (count > 1)
        tabs.append(rrb.Grid(contents=plots, grid_columns=1 + (len(plots) > 4), name=name))
    return tabs


def _vector_tabs(source: EpisodeSource) -> list[rrb.Container]:
    groups: dict[str, list[rrb.View]] = {"vectors": [], "bookkeeping": []}
    for key in plotted_vectors(source):
        plot = _plot(("vectors", key), key, legend=1 < source.columns[key].shape[0] <= PLOTS_A_TAB)
        groups["bookkeeping" if key in source.bookkeeping else "vectors"].append(plot)
    return [rrb.Grid(contents=plots, name=name) for name, plots in groups.items() if plots]


def _plot(entity: tuple[str, ...], name: str, *, legend: bool) -> rrb.View:
    return rrb.TimeSeriesView(origin=path_of(entity), name=name, plot_legend=rrb.PlotLegend(visible=legend))
