"""Show a dataset or a set of trials in Rerun, one recording for each episode."""

import logging
import os
import re
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from diffusion_policy.datasets.columns import Texts
from diffusion_policy.datasets.formats.zarr.trials import TrialEvent, TrialSource, is_trials
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Episodes, as_ranges, chosen_episodes
from diffusion_policy.errors import SettingsError, require
from diffusion_policy.evaluation.viewer.joints import robot_of
from diffusion_policy.runtime.policy import Policy, require_instructed
from diffusion_policy.tasks.loading import load
from diffusion_policy.tasks.named_data import open_data
from diffusion_policy.terminal import progress_bar

if TYPE_CHECKING:
    from diffusion_policy.evaluation.viewer.overlay import Overlay
    from diffusion_policy.evaluation.viewer.recording import Write

log = logging.getLogger(__name__)

WINDOW_BYTES, WINDOW_EPISODES = 2**29, 100
"""Without --episodes or --save, loading stops at this many bytes or episodes, so that the window opens quickly."""


@dataclass(frozen=True)
class Viewed:
    events: dict[int, list[TrialEvent]]
    """The alarms, holds, errors and instructions of each episode that was drawn, by the episode's number."""
    path: Path | None


def view(
    data: str | os.PathLike[str],
    *,
    policy: Policy | str | os.PathLike[str] | None = None,
    episodes: Episodes = None,
    skip_episodes: Episodes = None,
    instruction: str | None = None,
    save: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Viewed:
    """Open Rerun's window on `data`, and return once it is closed. With `save`, write that new .rrd file instead.

    A `policy` adds its crops, the hands and objects that it finds, its plans and its alarms. `instruction` is what
    it is told, in place of what the dataset says. `data` may also be an .rrd file that was saved.
    """
    require("rerun", "view")
    from diffusion_policy.evaluation.viewer.recording import require_new_file, writing

    if (given := Path(data).expanduser()).suffix == ".rrd" and given.is_file():
        if any(each is not None for each in (policy, episodes, skip_episodes, instruction, save)):
            raise SettingsError(f"{given} is already drawn, so it takes no options. Give the data that it came from.")
        _show(given)
        return Viewed({}, None)
    if instruction is not None and policy is None:
        raise SettingsError("--instruction is what a policy is told. Add --policy, or leave it out.")
    if saved := None if save is None else Path(save).expanduser():
        require_new_file(saved)
    with ExitStack() as stack:
        source = stack.enter_context(TrialSource(given) if is_trials(given) else open_data(data))
        (chosen,) = chosen_episodes([source], episodes, skip_episodes)
        indices = np.flatnonzero(np.isin(source.episode_numbers, chosen.episode_numbers)).tolist()
        overlay = None
        if policy is not None:
            from diffusion_policy.evaluation.viewer.overlay import Overlay

            loaded = stack.enter_context(load(policy)) if isinstance(policy, str | os.PathLike) else policy
            if instruction is not None:
                require_instructed(loaded.spec)
            overlay = Overlay(loaded, source, instruction)
        path = saved or Path(stack.enter_context(tempfile.TemporaryDirectory()), "episodes.rrd")
        with writing(path) as write:
            title, limited = given.resolve().name, saved is None and episodes is None
            events = _send(source, indices, overlay, write, title=title, limited=limited, progress=progress)
        if not saved:
            _show(path)
    return Viewed(events, saved)


def _show(path: Path) -> None:
    from diffusion_policy.evaluation.viewer.recording import show

    log.info("For the other episodes, click the dataset's name at Rerun's top left. Close its window to end this.")
    show(path)


def _send(
    source: EpisodeSource,
    indices: list[int],
    overlay: "Overlay | None",
    write: "Write",
    *,
    title: str,
    limited: bool,
    progress: bool,
) -> dict[int, list[TrialEvent]]:
    from diffusion_policy.evaluation.viewer.episode import EpisodeView, blueprint_for
    from diffusion_policy.evaluation.viewer.recording import Recording

    robot, instructions = overlay.robot if overlay else robot_of(source), source.instructions()
    eventful = bool(overlay or instructions or isinstance(source, TrialSource))
    blueprint = blueprint_for(source, robot.joints, overlay.crops if overlay else [], events=eventful)
    application = re.sub(r"[^\w-]+", "_", title, flags=re.ASCII)[-100:]
    spans, sent_steps, sent_bytes, events = episode_spans(source.episode_ends), 0, 0, {}
    with progress_bar("Episodes", int(np.diff(spans[indices]).sum()), enabled=progress) as update:

        def advance(steps: int) -> None:
            nonlocal sent_steps
            update(sent_steps := sent_steps + steps, episode.name)

        for count, index in enumerate(indices):
            if limited and (sent_bytes > WINDOW_BYTES or count == WINDOW_EPISODES):
                rest = as_ranges(source.episode_numbers[indices[count : 2 * count]].tolist())
                log.warning(f"The window has {count} of the {len(indices):,} episodes. For the next: --episodes {rest}")
                break
            episode = EpisodeView(source, index)
            episode.events += _instruction_events(instructions, *spans[index]) if instructions else []
            with closing(Recording(application, episode.number, episode.name, episode.times_s, write)) as recording:
                if not count:
                    recording.lay_out(blueprint)
                episode.send(recording, robot, overlay, advance)
            sent_bytes += recording.sent_bytes
            events[episode.number] = episode.events
    return events


def _instruction_events(instructions: Texts, start: int, stop: int) -> list[TrialEvent]:
    numbers = instructions.numbers[start:stop]
    changes = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return [TrialEvent(step, "instruction", text) for step in changes if (text := instructions.distinct[numbers[step]])]
