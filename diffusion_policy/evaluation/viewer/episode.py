"""Sending one episode's data to Rerun, and laying out the viewer's window."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import rerun.blueprint as rrb

from diffusion_policy.datasets.formats.zarr.trials import Plans, TrialEvent, TrialSource
from diffusion_policy.datasets.layout import view_of
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, printable
from diffusion_policy.evaluation.viewer.joints import Joint, Robot, plotted_vectors, read_numbers
from diffusion_policy.evaluation.viewer.recording import Recording, path_of
from diffusion_policy.runtime.trials.folder import EASING, HOLDING, TIME
from diffusion_policy.spec import SENSORS

if TYPE_CHECKING:
    from diffusion_policy.evaluation.viewer.overlay import EpisodeOverlay, Overlay

log = logging.getLogger(__name__)

BLOCK_VALUES, MAX_BLOCK_STEPS = 2**24, 256
"""Frames are read, compressed and sent in blocks of at most this size, so memory does not grow with the data."""
COLOURS = {"action": (255, 150, 40), "state": (80, 160, 255), "plan": (60, 220, 60), "sent": (200, 200, 200)}
MODES = {"following the policy": (40, 110, 60), "easing in": (60, 100, 170), "holding": (190, 60, 50)}
LEVELS = {"alarm": "WARN", "error": "ERROR", "hold": "WARN", "gap": "WARN"}
OUTCOMES = {True: "success", False: "failure", None: "not marked"}


class EpisodeView:
    """Sends one episode of `source` to a recording. `index` counts the source's episodes from 0."""

    def __init__(self, source: EpisodeSource, index: int) -> None:
        self._source, self._index, self.number = source, index, int(source.episode_numbers[index])
        self._start, self._stop = np.append(0, source.episode_ends)[index : index + 2].tolist()
        self.steps = np.arange(self._stop - self._start)
        self.events: list[TrialEvent] = []
        self.name = f"episode {self.number}"
        self.times_s = self.steps / source.fps if source.fps else None
        if isinstance(source, TrialSource):
            self.events += source.trials[index].events
            self.name = f"trial {self.number}: {OUTCOMES[source.trials[index].success]}"
            self.times_s = source.read_stored(TIME, self._start, self._stop).astype(np.float64).ravel()

    def send(
        self, recording: Recording, robot: Robot, overlay: "Overlay | None", advance: Callable[[int], None]
    ) -> None:
        """Send the whole episode. After each block of frames, `advance` is called with its number of steps."""
        source, drawn, plans = self._source, None, None
        self._send_vectors(recording, robot)
        if isinstance(source, TrialSource):
            with self._skipping_unreadable():
                plans = source.plans(self._index)
                self._send_commands(recording, robot, source)
        if overlay:
            from diffusion_policy.evaluation.viewer.overlay import EpisodeOverlay

            with self._skipping_unreadable():
                seed = None if isinstance(source, TrialSource) else self.number
                drawn = EpisodeOverlay(overlay, recording, self._start, self._stop, seed=seed)
        self._send_sensors(recording, drawn, advance)
        if drawn and drawn.planner:
            plans = drawn.planner.plans
            self.events += drawn.planner.events
        if plans is not None:
            self._send_plans(recording, robot, plans)
            if drawn:
                drawn.draw_plans(plans)
        for event in sorted(self.events, key=lambda each: each.step):
            recording.event(event.step, f"{event.kind}: {event.message}", LEVELS.get(event.kind, "INFO"))
        if alarms := sum(each.kind == "alarm" for each in self.events):
            recording.rename(f"{self.name}, {alarms} alarm{'s' * (alarms > 1)}")
        recording.flush()

    def _send_vectors(self, recording: Recording, robot: Robot) -> None:
        source, rows, states = self._source, (self._start, self._stop), {}
        for key in plotted_vectors(source):
            with self._skipping_unreadable():
                values = read_numbers(source, view_of(source, key), *rows)
                names = source.columns[key].names or [f"{key}[{entry}]" for entry in range(values.shape[1])]
                recording.series(("vectors", key), self.steps, values, names)
        for name, view in robot.states.items():
            with self._skipping_unreadable():
                states[name] = read_numbers(source, view, *rows)
        if robot.action:
            with self._skipping_unreadable():
                self._send_joints(recording, robot, "action", self.steps, read_numbers(source, robot.action, *rows))
        for entry, joint in enumerate(robot.joints):
            if (state := joint.state(states)) is not None:
                entity = ("joints", str(entry), "state")
                recording.series(entity, self.steps, state, [joint.state_name], COLOURS["state"])

    def _send_commands(self, recording: Recording, robot: Robot, source: TrialSource) -> None:
        steps, times_s, actions = source.sent(self._index)
        self._send_joints(recording, robot, "sent", steps, actions, times_s)
        easing, holding = (source.read(key, self._start, self._stop)[:, 0] > 0 for key in (EASING, HOLDING))
        recording.states(("controller",), np.array(list(MODES))[np.where(holding, 2, easing)], MODES)

    def _send_plans(self, recording: Recording, robot: Robot, plans: Plans) -> None:
        """Plot, at each timestep, the action that the most recently predicted chunk holds for that timestep."""
        latest = np.searchsorted(plans.steps, self.steps, side="right") - 1
        steps, latest = self.steps[latest >= 0], latest[latest >= 0]
        within = (age := steps - plans.steps[latest]) < plans.actions.shape[1]
        self._send_joints(recording, robot, "plan", steps[within], plans.actions[latest[within], age[within]])

    def _send_joints(
        self,
        recording: Recording,
        robot: Robot,
        line: str,
        steps: np.ndarray,
        actions: np.ndarray,
        times_s: np.ndarray | None = None,
    ) -> None:
        for entry in range(len(robot.joints) if len(steps) else 0):
            recording.series(("joints", str(entry), line), steps, actions[:, entry], [line], COLOURS[line], times_s)

    def _send_sensors(
        self, recording: Recording, drawn: "EpisodeOverlay | None", advance: Callable[[int], None]
    ) -> None:
        sensors = {key: column for key, column in self._source.columns.items() if column.kind in SENSORS}
        senders = {"image": recording.pictures, "depth": recording.depth, "points": recording.clouds}
        values = sum(math.prod(column.shape) for column in sensors.values())
        size = min(max(BLOCK_VALUES // max(values, 1), 1), MAX_BLOCK_STEPS)
        for first in range(0, len(self.steps), size):
            steps, frames = self.steps[first : first + size], {}
            for key, column in sensors.items():
                with self._skipping_unreadable(first):
                    frames[key] = self._source.read(key, self._start + first, self._start + first + len(steps))
                    senders[column.kind](("cameras", key), steps, frames[key])
            if drawn:
                drawn.add(steps, frames)
            recording.flush()
            advance(len(steps))

    @contextmanager
    def _skipping_unreadable(self, step: int = 0) -> Iterator[None]:
        """Report a column that cannot be read and leave it out, so that the rest of the episode is shown."""
        try:
            yield
        except DataError as error:
            if str(error) not in (each.message for each in self.events):
                log.warning("Part of %s is not shown. %s", self.name, printable(str(error)))
                self.events.append(TrialEvent(step, "error", str(error)))


PLOTS_PER_TAB = 14
UNKNOWN_FPS = 10


def blueprint_for(
    source: EpisodeSource, joints: list[Joint], crops: list[tuple[str, str]], *, events: bool
) -> rrb.Blueprint:
    """Lay out the window: cameras, `crops` (column, title) and events on the left, and the plots on the right."""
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
        grid = rrb.Grid(contents=views, grid_columns=min(len(crops), 4), name="crops")
        rows.append((grid, 2 * math.ceil(len(crops) / 4)))
    if trials:
        rows.append((rrb.StateTimelineView(origin="controller", name="controller"), 1.3))
    if events:
        text = rrb.TextLogColumns(text_log_columns=["loglevel", "body"])
        rows.append((rrb.TextLogView(origin="events", name="events", columns=text), 2))
    columns: list[rrb.Container] = []
    if rows:
        columns.append(rrb.Vertical(contents=[each for each, _ in rows], row_shares=[height for _, height in rows]))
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
    """Spread the joints' plots over tabs. A legend covers most of a small plot, so only a tab's first has one."""
    tabs: list[rrb.Container] = []
    count = math.ceil(len(joints) / PLOTS_PER_TAB)
    for tab in range(count):
        entries = range(tab * len(joints) // count, (tab + 1) * len(joints) // count)
        plots = [_plot(("joints", str(entry)), joints[entry].name, legend=entry == entries[0]) for entry in entries]
        name = "joints" + f" {entries[0]}-{entries[-1]}" * (count > 1)
        tabs.append(rrb.Grid(contents=plots, grid_columns=1 + (len(plots) > 4), name=name))
    return tabs


def _vector_tabs(source: EpisodeSource) -> list[rrb.Container]:
    groups: dict[str, list[rrb.View]] = {"vectors": [], "bookkeeping": []}
    for key in plotted_vectors(source):
        plot = _plot(("vectors", key), key, legend=1 < source.columns[key].shape[0] <= PLOTS_PER_TAB)
        groups["bookkeeping" if key in source.bookkeeping else "vectors"].append(plot)
    return [rrb.Grid(contents=plots, name=name) for name, plots in groups.items() if plots]


def _plot(entity: tuple[str, ...], name: str, *, legend: bool) -> rrb.View:
    return rrb.TimeSeriesView(origin=path_of(entity), name=name, plot_legend=rrb.PlotLegend(visible=legend))
