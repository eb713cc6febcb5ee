"""Ape-X (Horgan et al., 2018): n-step double Q-learning from one prioritized replay, and its DDPG form."""

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.improve.choosing.learner import Learner, Networks, make_buffer
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.chooser import Chooser, pick
from diffusion_policy.replay import NStep, n_step

OFFSET_COST = 0.01
"""Keeps DDPG's offsets near zero wherever the critic is indifferent."""


def _transitions(experience: Experience, settings: Practice) -> NStep:
    rewards = experience.columns["reward"]
    return n_step(rewards, experience.lengths, experience.terminated, settings.n_steps, settings.discount)


def first_errors(experience: Experience, settings: Practice) -> np.ndarray:
    """TD errors from the values that the actor computed anyway. Those are taken out, as nothing else needs them."""
    value, best_value = experience.columns.pop("value"), experience.columns.pop("best_value")
    starts, returns, ends, discounts = _transitions(experience, settings)
    return (returns + discounts * best_value[ends] - value[starts]).astype(np.float32)


class Apex(Learner):
    def __init__(self, chooser: Chooser, settings: Practice) -> None:
        super().__init__(Networks(chooser), settings)
        self.replay = make_buffer(settings, settings.capacity)

    def store(self, experience: Experience) -> int:
        columns = experience.columns
        starts, returns, ends, discounts = _transitions(experience, self.settings)
        proposed = columns["chunks"][starts, columns["choice"][starts]]
        items = {
            "features": columns["features"][starts],
            "taken": proposed,
            "return": returns.astype(np.float32),
            "discount": discounts.astype(np.float32),
            "next_features": columns["features"][ends],
            "next_chunks": columns["chunks"][ends],
        }
        if "offset" in columns:
            items |= {"proposed": proposed, "taken": proposed + columns["offset"][starts]}
        self.replay.add(items, experience.first_errors)
        return len(starts)

    def loss(self, progress: float) -> tuple[Tensor, int, dict[str, Tensor]]:
        sample = self.replay.sample(self.settings.batch_size, progress)
        batch = self.tensors({**sample.items, "weight": sample.weights})
        value = self.live.chooser(batch["features"], batch["taken"][:, None])[:, 0]
        error = self.targets(batch) - value
        # A diverged error must not reach the priorities. The loss carries it to the run's own check.
        self.replay.update(sample.ids, error.detach().nan_to_num(0, 0, 0).cpu().numpy())
        loss = (batch["weight"] * error.square()).mean()
        return loss + self._offset_loss(batch), len(value), {"loss": loss, "value": value.mean()}

    @torch.no_grad()
    def targets(self, batch: dict[str, Tensor]) -> Tensor:
        """The online network picks among the next proposals, and the target network values the pick."""
        features, chunks, target = batch["next_features"], batch["next_chunks"], self.ema.chooser
        if target.nudger:
            chunks = chunks + target.offsets(features, chunks)
        if chunks.shape[1] > 1:
            chunks = pick(chunks, self.live.chooser(features, chunks).argmax(-1))[:, None]
        return batch["return"] + batch["discount"] * target(features, chunks)[:, 0]

    def _offset_loss(self, batch: dict[str, Tensor]) -> Tensor | float:
        """DDPG's actor climbs the critic. It climbs the averaged one, which takes no gradient."""
        chooser = self.live.chooser
        if chooser.nudger is None:
            return 0.0
        proposed = batch["proposed"][:, None]
        offsets = chooser.offsets(batch["features"], proposed)
        value = self.ema.chooser(batch["features"], proposed + offsets)
        return OFFSET_COST * (offsets / chooser.offset).square().mean() - value.mean()
