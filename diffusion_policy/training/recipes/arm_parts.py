"""The parts that the `arm` recipe adds to a policy, where the robot's profile and its sensors allow them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.actions.targets import TargetsConfig
from diffusion_policy.encoders.hand.camera import HandConfig
from diffusion_policy.encoders.object_poses import find_poses
from diffusion_policy.encoders.objects.encoder import DetectionConfig, ObjectsConfig
from diffusion_policy.encoders.objects.silhouette import SilhouetteConfig
from diffusion_policy.encoders.stage import StageConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.runtime.feedback import Feedback
from diffusion_policy.training.recipes.settings import Settings

log = logging.getLogger(__name__)


def with_arm_parts(config: PolicyConfig, settings: Settings, vectors: Mapping[str, np.ndarray]) -> PolicyConfig:
    """`vectors` are the recorded values of each observed one."""
    spec, encoders, codecs = config.spec, list(config.encoders), config.codecs
    cameras = [each for each in encoders if isinstance(each, HandConfig) and each.features[0] in spec.images]
    for part in (ObjectsConfig, SilhouetteConfig):  # Each is kept only where its survey finds something.
        encoders += [part(features=each.features) for each in cameras if each.features[1:]]
    states = [each for each in encoders if isinstance(each, StageConfig) and each.features == tuple(spec.vectors)]
    if states and (poses := find_poses(spec, vectors)):
        log.info(
            "The state holds the pose of %d object(s), so the policy also sees it from the hand.", len(poses.objects)
        )
        skipped = tuple(index for pose in poses.repeats for index in pose.entries)
        encoders = [replace(each, skipped=skipped) if each is states[0] else each for each in encoders] + [poses]
    if settings.relative_actions and not settings.relative_to and (feedback := Feedback.fitting(spec)):
        log.info(
            "The action's steps are learnt as targets, and carried out in closed loop (unless --no-relative-actions)."
        )
        codecs = (TargetsConfig(feedback=feedback), *codecs)
    return replace(config, encoders=tuple(encoders), codecs=codecs)


def with_objects_in_mind(settings: Settings, config: PolicyConfig, given: Mapping[str, Any]) -> Settings:
    """The settings, once it is known whether objects were found.

    The blur of the state makes the views learn to look. With objects, the second stage needs it no longer. It would
    only teach the policy to read the robot's pose from how the arm appears, which a moved camera falsifies.
    """
    found = any(isinstance(each, ObjectsConfig) for each in config.encoders)
    if not (found and settings.stored_share and settings.stored_blur) or given.get("stored_blur") is not None:
        return settings
    log.info("The objects tell the policy where to go, so the second stage reads the state as it is: stored_blur 0.")
    return replace(settings, stored_blur=0.0)


def require_one_frame_size(config: PolicyConfig) -> None:
    """The hands and the objects of one camera are found in the same pixels."""
    for each in config.encoders:
        if isinstance(each, HandConfig | DetectionConfig):
            camera = each.features[0]
            if each.frames(config.spec)[camera].size != config.frames[camera].size:
                raise SettingsError(
                    f"The encoders of {camera} ask for frames of two sizes. Set both with --image-size."
                )
