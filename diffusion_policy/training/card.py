"""A run's model card, for the Hugging Face Hub. It is made from the checkpoint's config, which names no folders."""

import json
from collections.abc import Mapping
from typing import Any

from diffusion_policy.policy.checkpoint import CONFIG_FILE, CURVES_FILE, RUN_CHECKPOINT, WEIGHTS_FILE
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.spec import Feature

SHARED_FILES = ("README.md", CURVES_FILE, f"{RUN_CHECKPOINT}/{CONFIG_FILE}", f"{RUN_CHECKPOINT}/{WEIGHTS_FILE}")
"""The rest is for resuming, and `settings.json` holds this machine's paths."""

_STAGES = {"imitation": "Imitation", "practice": "Practice", "imported": "Imported"}
_CHECKS = {
    "action_error": "At the last check, the held-out action error was {action_error:.3g}.",
    "score": "The last rollouts, on {episodes} selection seeds, scored {score:.3f}.",
    "success_rate": "{success_rate:.0%} of them succeeded.",
}
_CARD = """\
---
library_name: diffusion-policy
pipeline_tag: robotics
tags:
- robotics
- diffusion-policy
---

# A diffusion policy

```python
import diffusion_policy

controller = diffusion_policy.load("OWNER/NAME").controller()
action = controller.act(observation)  # a dict with the observations below, once a control step
```

## Observations and action

| Name | Kind | Shape | Entries |
|---|---|---|---|
{features}

It observes {spec.obs_horizon} steps, predicts {spec.pred_horizon} and executes {spec.action_horizon}{rate}.

## Training

{training}

![Training curves]({curves})

## Sharing

In the run folder. The other files are for resuming, and `settings.json` names local folders.

```sh
hf upload OWNER/NAME . {included}
```
"""


def model_card(config: PolicyConfig, metrics: Mapping[str, Any]) -> str:
    """`metrics` are the latest of each."""
    spec = config.outer_spec
    lines = _history(config.training)
    if config.environment:
        lines.append(f"Its environment is {_literal(config.environment.id)}.")
    selection = config.training.get("selection") or {}
    if selection.get("kept") == selection.get("last"):  # Otherwise the last check was of a policy that was not kept.
        lines += [line.format_map(metrics) for name, line in _CHECKS.items() if metrics.get(name) is not None]
    return _CARD.format(
        features="\n".join(_row(*each) for each in [*spec.observations.items(), ("action", spec.action)]),
        spec=spec,
        rate=f", at {spec.control_hz:g} Hz" if spec.control_hz else "",
        training="\n".join(f"- {line}" for line in lines),
        curves=CURVES_FILE,
        included=" ".join(f"--include {name}" for name in SHARED_FILES),
    )


def _history(training: Mapping[str, Any]) -> list[str]:
    """A line for each stage, oldest first. An earlier release, or somebody else, may have left any part out."""
    facts = {name: training.get(name) for name in ("algo", "from", "practice_episodes", "updates", "minutes")}
    data, settings = training.get("data", {}), training.get("settings", {})
    facts = {"data": data.get("name"), "episodes": data.get("episodes"), "steps": data.get("steps")} | facts
    facts |= {name: settings.get(name) for name in ("preset", "init", "seed")}
    stated = [f"{name.replace('_', ' ')} {_literal(str(value))}" for name, value in facts.items() if value is not None]
    stage = _STAGES.get(training.get("method", ""), "Training")
    return [*_history(training.get("started_from", {})), f"{stage}: {', '.join(stated)}."] if training else []


def _row(name: str, feature: Feature) -> str:
    return f"| {_literal(name)} | {feature.kind} | {feature.shape} | {', '.join(map(_literal, feature.names or ()))} |"


def _literal(text: str) -> str:
    """As code, with escapes for whatever could end the code or a table's cell."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace("`", r"\u0060").replace("|", r"\u007c")
    return f"`{escaped or ' '}`"
