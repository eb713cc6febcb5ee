"""Marking trials as successes or failures. Each mark is a file of its own, so any process may set one at any time."""

import json
import os
from pathlib import Path

import numpy as np

from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.runtime.trials.arrays import stored_rows
from diffusion_policy.storage import write_json

ATTRIBUTE = "trials"
"""The root attribute that makes a zarr a set of trials."""
ENDS = "meta/episode_ends"


def description_file(trial: int) -> str:
    return f"trials/{trial:06d}.json"


def mark_file(trial: int) -> str:
    return f"trials/{trial:06d}.mark.json"


def count_trials(folder: Path) -> int:
    """How many trials have begun, with any that is still running."""
    try:
        count = stored_rows(folder / ENDS) if ATTRIBUTE in json.loads((folder / ".zattrs").read_bytes()) else 0
    except (KeyError, OSError, TypeError, ValueError):
        count = 0
    if not count:
        raise DataError(f"{folder} holds no trials. Name the folder that the option `record` was given, after a run.")
    return count


def require_outcome(success: object) -> bool:
    if not isinstance(success, bool | np.bool_):
        raise SettingsError(f"success is {success!r}. Give True or False.")
    return bool(success)


def mark_trial(folder: str | os.PathLike[str], success: bool | None, trial: int | None = None) -> int:
    """Mark a trial, by default the latest, and return its number. None takes its mark away."""
    path = Path(folder).expanduser()
    count = count_trials(path)
    trial = count - 1 if trial is None else trial
    if not isinstance(trial, int | np.integer) or not 0 <= trial < count:
        raise SettingsError(f"{path} has no trial {trial!r}. Choose from 0 to {count - 1}.")
    write_json(path / mark_file(trial), {"success": None if success is None else require_outcome(success)})
    return int(trial)
