"""The settings that every figure of a bench shares, and the check that a resumed bench still has them."""

from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from diffusion_policy.bench.suites import SUITES
from diffusion_policy.errors import SettingsError
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS


@dataclass(frozen=True, kw_only=True)
class Plan:
    suite: str
    minutes: float
    threads: int
    episodes: int
    first_seed: int = REPORTING_SEEDS.start
    seed: int = 0
    device: str = "cpu"
    """Where every policy is trained and scored."""
    config: dict[str, Any] = field(default_factory=dict)
    """Other settings of `train`."""
    data_digest: str | None = None
    """Of the user's file, where the suite needs one."""
    practice_minutes: float | None = None
    """Of each policy, after it has been scored."""
    version: str = field(default_factory=lambda: version("diffusion-policy"))

    @property
    def episodes_a_run(self) -> int:
        suite = SUITES[self.suite]
        return self.episodes * (len(suite.tasks) if suite.one_policy else 1)

    def data(self, task: str, file: Path | None) -> str:
        return SUITES[self.suite].dataset(task, file)

    def env(self, task: str) -> str:
        return SUITES[self.suite].env.format(task=task)

    def require_same(self, began: "Plan", folder: Path) -> None:
        now, then = msgspec.to_builtins(self), msgspec.to_builtins(began)
        for name in now:
            if now[name] != then[name]:
                raise SettingsError(
                    f"The bench in {folder} began with {name} {then[name]}, and this command has {now[name]}. Figures "
                    "of different settings are never mixed. Repeat its settings, or choose another --out."
                )
