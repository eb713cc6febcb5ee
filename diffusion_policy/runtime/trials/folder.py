"""Writing trials into a replay-buffer zarr, one episode each. `docs/trials.md` describes the layout.

The data rows are written first, and `meta/episode_ends` last, which commits them. In between, the arrays are longer
than the episodes, and the marker file `.appending` tells readers that this is expected.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from diffusion_policy.errors import OutputError, SettingsError, require
from diffusion_policy.runtime.instructions import MOST_CHARACTERS
from diffusion_policy.runtime.trials.arrays import RowArray, is_stored_as_jpeg, replace_json, stored_rows
from diffusion_policy.runtime.trials.entries import End, Entry, Event, Mark, Sent, Start, Step
from diffusion_policy.runtime.trials.marks import (
    ATTRIBUTE,
    ENDS,
    NOTHING_TO_MARK,
    description_file,
    mark_file,
    mark_trial,
)
from diffusion_policy.spec import Spec
from diffusion_policy.storage import LOCK_FILE, PARTIAL_SUFFIX

FORMAT_VERSION = 1
APPENDING = ".appending"
ACTION, TIME, HOLDING, EASING = "action", "trial/time_s", "trial/holding", "trial/easing"
MOST_EVENTS = 1000
"""The most events that are listed for a trial. Later holds still show in `HOLDING`."""
_DTYPES = {"image": "u1", "text": f"<U{MOST_CHARACTERS}"}

Table = dict[str, RowArray]


class TrialFolder:
    """Adds one policy's trials to the folder `path`, which it locks until `close`."""

    def __init__(self, path: Path, spec: Spec, about: Mapping[str, Any]) -> None:
        self.path, self._spec, self._attributes = path, spec, _attributes(spec, about)
        self._tables: dict[str, Table] = {}
        self._description: dict[str, Any] | None = None
        """The content of the running trial's JSON file, or None between trials."""
        self._first_row: int | None = None
        """The row at which the running trial begins, once it has a step."""
        self._described = False
        filelock = require("filelock", "all")
        self._lock = filelock.FileLock(path / LOCK_FILE, timeout=0, thread_local=False)
        try:
            self._require_own()
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout as error:
            raise OutputError(f"Another program is recording into {path}. End it, or choose another folder.") from error
        except OSError as error:
            raise OutputError(f"Cannot record into {path}: {error.strerror}. Choose another folder.") from error

    def __str__(self) -> str:
        return str(self.path)

    def write(self, entry: Entry) -> None:
        match entry:
            case Start():
                self._end()
                started = datetime.now().astimezone().isoformat(timespec="seconds")
                self._description = asdict(entry) | {"started": started, "ended": False, "events": []}
            case Step() if self._description:
                self._add_step(entry)
            case Sent() if self._description and self._first_row is not None:
                period_s = 1 / (self._description["control_hz"] or np.inf)
                for number, action in enumerate(entry.actions):
                    self._add("sent", action=action, time_s=entry.time_s + number * period_s)
            case Event() if self._description:
                self._add_event(entry, self._description)
            case End():
                self._end()
            case Mark():
                if not self._tables or (self._description and self._first_row is None):
                    raise SettingsError(NOTHING_TO_MARK)
                self.commit()
                mark_trial(self.path, entry.success, self._ends.rows - 1 if self._description else None)

    def commit(self) -> None:
        if self._first_row is None:
            return
        for table in self._tables.values():
            for array in table.values():
                array.commit()
        if not self._described:
            replace_json(self.path / description_file(self._ends.rows - 1), self._description)
            self._described = True
        self._ends.set_last(self._rows)
        self._ends.commit()

    def close(self) -> None:
        try:
            self._end()
            if self._tables:
                (self.path / APPENDING).unlink(missing_ok=True)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Release the folder's lock without committing anything, after a write has failed."""
        self._lock.release()

    def _require_own(self) -> None:
        if not self.path.exists() or all(
            each.name == LOCK_FILE or each.name.endswith(PARTIAL_SUFFIX) for each in self.path.iterdir()
        ):
            return
        try:
            stored = json.loads((self.path / ".zattrs").read_bytes())[ATTRIBUTE]
            same = all(stored[key] == self._attributes[ATTRIBUTE][key] for key in ("format_version", "policy"))
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise OutputError(f"{self.path} holds something other than trials. Record into another folder.") from error
        if not same:
            raise OutputError(f"{self.path} holds the trials of another policy. Give each policy a folder of its own.")

    def _open(self) -> None:
        """Open the arrays to append after the last committed step. Rows left by a killed process are overwritten."""
        path, spec, action = self.path, self._spec, (self._spec.action.shape, "<f4")
        replace_json(path / ".zattrs", self._attributes)
        (path / APPENDING).touch()
        (path / "trials").mkdir(exist_ok=True)
        self._ends = RowArray(path / ENDS, (), "<i8", stored_rows(path / ENDS))
        self._rows = int(self._ends.read().max(initial=0))
        data = {name: (each.shape, _DTYPES.get(each.kind, "<f4")) for name, each in spec.observations.items()}
        data |= {ACTION: action, TIME: ((), "<f8"), HOLDING: ((), "?"), EASING: ((), "?")}
        jpeg = {name for name, each in spec.observations.items() if is_stored_as_jpeg(each)}
        self._tables["data"] = {
            name: RowArray(path / "data" / name, *form, self._rows, jpeg=name in jpeg) for name, form in data.items()
        }
        others: dict[str, dict[str, tuple[tuple[int, ...], str]]] = {
            "plans": {"actions": ((spec.full_horizon, spec.action_size), "<f4")},
            "sent": {"action": action, "time_s": ((), "<f8")},
        }
        for group, forms in others.items():
            rows = RowArray(path / group / "row", (), "<i8", stored_rows(path / group / "row"))
            rows.keep(int(np.searchsorted(rows.read(), self._rows)))
            arrays = {name: RowArray(path / group / name, *form, rows.rows) for name, form in forms.items()}
            self._tables[group] = arrays | {"row": rows}
        names = [ENDS, *(f"{group}/{name}" for group, table in self._tables.items() for name in table)]
        for parent in {parent for name in names for parent in PurePosixPath(name).parents}:
            replace_json(path / parent / ".zgroup", {"zarr_format": 2})

    def _add_step(self, step: Step) -> None:
        if not self._tables:
            self._open()
        if first := self._first_row is None:
            (self.path / mark_file(self._ends.rows)).unlink(missing_ok=True)
            self._ends.append(self._rows + 1)
            self._first_row, self._described = self._rows, False
        row: dict[str, Any] = {ACTION: step.action, TIME: step.time_s, HOLDING: step.holding, EASING: step.easing}
        row |= step.observation
        for name, array in self._tables["data"].items():
            array.append(row[name])
        self._rows += 1
        if step.plan is not None:
            plan = np.full((self._spec.full_horizon, self._spec.action_size), np.nan, np.float32)
            plan[: len(step.plan)] = step.plan[: len(plan)]
            self._add("plans", actions=plan)
        if first:  # From now on, a mark from another process finds this trial.
            self.commit()

    def _add(self, group: str, **values: Any) -> None:
        for name, value in (values | {"row": self._rows - 1}).items():
            self._tables[group][name].append(value)

    def _add_event(self, event: Event, description: dict[str, Any]) -> None:
        description["every_step"] &= event.kind != "gap"
        if len(description["events"]) < MOST_EVENTS:
            step = 0 if self._first_row is None else self._rows - self._first_row
            description["events"].append(asdict(event) | {"step": step})
        self._described = False

    def _end(self) -> None:
        if self._description:
            self._description["ended"], self._described = True, False
            self.commit()
        self._description, self._first_row = None, None


def _attributes(spec: Spec, about: Mapping[str, Any]) -> dict[str, Any]:
    for name in spec.observations:
        odd = any(not part or part.startswith(".") or "\\" in part or "\0" in part for part in name.split("/"))
        if odd or name.split("/")[0] in (ACTION, "trial"):
            raise SettingsError(f"The observation {name!r} cannot name an array of a trial. Rename it with --observe.")
    # These are the same for a checkpoint, its export and its server. The alarm's limits depend on the weights.
    facts = [spec.to_plain(), about.get("usual"), about.get("training", {}).get("minutes"), about.get("after_practice")]
    identity = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
    data, vectors = about.get("data") or {}, {name: spec.observations[name] for name in spec.vectors}
    columns = {**(data.get("columns") or {}), ACTION: data.get("action_columns") or ACTION}
    return {
        "source": "policy",
        "fps": spec.control_hz,
        "names": {name: each.names for name, each in (vectors | {ACTION: spec.action}).items() if each.names},
        "action_keys": [ACTION],
        "bookkeeping": [TIME, HOLDING, EASING],
        "depth": spec.of_kind("depth") or None,
        ATTRIBUTE: {"format_version": FORMAT_VERSION, "policy": identity, "columns": columns},
    }
