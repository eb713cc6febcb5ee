"""Finding a task or a policy by its name."""

import logging
import os
from pathlib import Path
from typing import Any

import pusht_data
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.policy.checkpoint import find_checkpoint, load_checkpoint
from diffusion_policy.policy.devices import pick_device
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks import pusht
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


def make_task(env: str, kwargs: dict[str, Any]) -> Task:
    if env not in pusht.IDS:
        raise SettingsError(f"There is no environment {env!r}. Use --env pusht, or train with --env none.")
    return pusht.PushT(kwargs)


def task_for_data(source: EpisodeSource, env: str | None, kwargs: dict[str, Any]) -> Task | None:
    """The task that `env` names or, if it is None, the one that the data's layout suggests."""
    if env is None and pusht.looks_like_pusht(source):
        log.info("Recognised Push-T by the data's layout. If it is something else, pass --env none.")
        env = "pusht"
    if env is None or env == "none":
        if kwargs:
            raise SettingsError("--env-kwargs needs an environment, and there is none. Add --env, or leave them out.")
        log.info("There is no task, so no rollouts: the held-out action error is the guide.")
        return None
    recorded = source.attributes.get("env_kwargs")
    return make_task(env, {**(recorded if isinstance(recorded, dict) else {}), **kwargs})


def load(policy: str | os.PathLike[str], *, device: str = "auto") -> TorchPolicy:
    """Open a bundled policy by its name, a run folder or a checkpoint folder.

    A bundled name wins over a folder of the same name: write `./pusht-image` for the folder.
    """
    path = pusht_data.POLICIES.get(policy) if isinstance(policy, str) else None
    path = path or Path(policy).expanduser()
    if folder := find_checkpoint(path):
        return TorchPolicy(load_checkpoint(folder).to(pick_device(device)), folder=folder)
    problem = "holds no checkpoint (no config.json)" if path.exists() else "does not exist"
    raise CheckpointError(
        f"{path} {problem}. Give a run folder, a checkpoint folder, or one of {', '.join(pusht_data.POLICIES)}."
    )
