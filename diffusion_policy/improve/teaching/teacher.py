"""The teacher: a small diffusion policy with the camera policy's actions, which reads the simulator's points."""

from dataclasses import replace

import numpy as np
import torch

from diffusion_policy.actions.targets import Targets
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.denoisers.mlp import MlpConfig
from diffusion_policy.diffusion.coarse import CoarseFlow
from diffusion_policy.encoders.base import Demonstrations
from diffusion_policy.encoders.stage import StageConfig
from diffusion_policy.improve.experience import Columns
from diffusion_policy.improve.imitating.learner import WindowLearner
from diffusion_policy.improve.settings import Practice
from diffusion_policy.improve.teaching.points import PointsDisplacement, ScenePointsConfig
from diffusion_policy.policy.config import ConditionConfig, PolicyConfig
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.tasks.scene import SCENE, SceneLayout
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.transforms.base import ACTIONS
from diffusion_policy.transforms.displacement import Displacement

WIDTH, BATCH_SIZE, AVERAGE_RATE = 192, 256, 0.01
LEARNT_STEPS = 24
FIRST_UPDATES = 500
"""The teacher makes at least so many before it first plays."""
CHOOSER_REUSE = 32.0


def chooser_settings(settings: Practice) -> Practice:
    """For the teacher's practice by Ape-X or IMPALA. The batch and the rates that were given are the policy's."""
    own = {name: getattr(Practice, name) for name in ("batch_size", "learning_rate", "average_rate")}
    reuse = CHOOSER_REUSE if settings.teacher_algo == "apex" else None
    return replace(settings, algo=settings.teacher_algo, teacher_algo="self", reward_scale=1.0, reuse=reuse, **own)


def new_teacher(
    student: PolicyNetwork,
    layout: SceneLayout,
    windows: Columns,
    lengths: np.ndarray,
    settings: Practice,
    displacement: Displacement | None,
) -> tuple[WindowLearner, ScenePointsConfig]:
    """Its learner and what it reads, from the `windows` of some successes, which have `lengths` windows each."""
    arm, spec = PRESETS["arm"], student.config.spec
    vectors = {name: spec.observations[name] for name in spec.vectors}
    spec = layout.observed_by(replace(spec, observations=vectors))
    history = {name: torch.from_numpy(windows[name]) for name in spec.vectors}
    rows = {name: values[:, -1] for name, values in history.items()}
    turns = [hand for codec in student.codecs if isinstance(codec, Targets) for hand in codec.hands]
    frames = tuple((each.response.feature, each.rotation) for each in turns if each.rotation)
    points = replace(ScenePointsConfig.found(layout, rows[SCENE]), hand_frames=frames)
    state = [StageConfig(features=tuple(vectors), reads_rotations=True)] if vectors else []
    stride = max(1, round(spec.pred_horizon / LEARNT_STEPS))
    config = PolicyConfig(
        spec=spec,
        encoders=(*state, points),
        condition=ConditionConfig(width=WIDTH, layers=2),
        denoiser=MlpConfig(width=WIDTH, blocks=2, muon=True, stride=stride),
        objective=CoarseFlow(last_time=arm["coarse.last_time"], settling=arm["coarse.settling"]),
        codecs=student.config.codecs,
    )
    network, spans = PolicyNetwork(config), episode_spans(lengths.cumsum())
    seen = Demonstrations(rows, history, torch.from_numpy(windows[ACTIONS]), spans, lambda name, at: rows[name][at])
    for encoder in network.encoders:
        encoder.fit(seen)
    for own, learnt in zip(network.codecs, student.codecs, strict=True):
        own.load_state_dict(learnt.state_dict())
    recipe = Settings(preset="arm", **{name: arm[name] for name in ("muon_rows", "muon_steps", "learning_rate")})
    rates: dict = {"learning_rate": recipe.learning_rate, "average_rate": AVERAGE_RATE}
    settings = replace(settings, batch_size=BATCH_SIZE, reuse=None, **rates)
    displaced = PointsDisplacement(displacement, points, spec, rows) if displacement and points.hands else None
    network = network.to(next(student.parameters()).device)
    learner = WindowLearner(network, settings, recipe, None, displaced, stored=False)
    learner.begin_with(windows, lengths, FIRST_UPDATES)
    return learner, points
