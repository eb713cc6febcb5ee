"""What the user and earlier runs ask of the held-out episodes, and what training says about them."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import as_ranges, named_episodes
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.training.batches.split import Holdout
from diffusion_policy.training.recipes.settings import Settings

log = logging.getLogger(__name__)


def holdout_of(
    source: EpisodeSource, hashes: Sequence[str], config: PolicyConfig, settings: Settings, *, again: bool
) -> Holdout:
    """`hashes` identify the source's episodes, and `config` is that of the policy that training starts from.

    With `again`, that policy came from this very split, as when a run resumes.
    """
    earlier = np.flatnonzero(np.isin(hashes, config.held_out or [])).tolist()
    if again and earlier:
        return Holdout(named=earlier)
    named = []
    if settings.holdout_episodes is not None:
        named = np.flatnonzero(named_episodes([source], settings.holdout_episodes, "--holdout-episodes")).tolist()
    seen = np.flatnonzero(np.isin(hashes, list(config.trained_on) if settings.init else [])).tolist()
    return Holdout(named, source.validation_episodes or (), earlier, seen)


def log_holdout(
    hashes: Mapping[int, str], held_out: Sequence[str], trained_on: Mapping[str, int], parent: PolicyConfig | None
) -> None:
    """`hashes` are by each episode's number. `parent` is the policy that is fine-tuned."""
    earlier = set(parent.held_out or ()) if parent else set()
    if numbers := [number for number, each in hashes.items() if each in held_out]:
        kept = as_ranges(number for number in numbers if hashes[number] in earlier)
        log.info(
            f"Holding out episode{'s' * (len(numbers) > 1)} {as_ranges(numbers)}."
            + f" The policy in --init held out {kept} too, so they show what fine-tuning forgets." * bool(kept)
        )
    if parent is None:
        return
    # Fine-tuning trains on these, and the earlier policy saw none or only a part of them.
    further = {
        number: each for number, each in hashes.items() if trained_on.get(each, 0) > parent.trained_on.get(each, 0)
    }
    if lost := as_ranges(number for number, each in further.items() if each in earlier or each in parent.trained_on):
        log.warning(
            f"Training on what the policy in --init held out of episodes {lost}, so those can no longer show what it "
            "forgets. To measure that, evaluate both policies on new episodes of the old task."
        )
    if parent.held_out is None and parent.trained_on.keys() & hashes.values():
        first_episodes = list(hashes)[: parent.training.get("data", {}).get("episodes", 0)]
        unseen = [number for number in first_episodes if hashes[number] not in parent.trained_on]
        if trained := as_ranges(further.keys() & set(unseen)):
            log.warning(
                f"Training on episodes {trained}, which the policy in --init may have held out: it does not record "
                f"which it did. To measure what it forgets, add --holdout-episodes {as_ranges(unseen)}."
            )
