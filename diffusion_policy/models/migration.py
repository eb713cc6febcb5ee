"""Converting older checkpoints and run folders to the current format. Format 1 had one flat architecture."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from diffusion_policy.encoders.hand.camera import HandConfig
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.runtime.old_formats import with_recovered_profile

Plain = dict[str, Any]

# Defaults for the fields that some configs of format 1 lack, the bundled ones among them.
_UNSTORED = {"encoder_width": 64, "image_size": None, "colour_jitter": 0.0, "motion": False}
_UNSTORED |= {"transformer_width": 256, "transformer_layers": 8, "transformer_dropout": 0.1, "body_frame": False}
_RECIPE = ("encoder", "motion", "body_frame", "relative_points", "relative_actions", "denoiser")
_PUSHT = ("pusht", "pusht_sim/PushT-v0", "pusht_sim/PushTImage-v0")


def config_from_1(old: Plain) -> Plain:
    """Convert a config of format 1. Anything else raises LookupError, AttributeError or TypeError."""
    model, spec, scene, anchor = _UNSTORED | old["model"], old["spec"], old.get("scene"), old.get("anchor")
    for each in old.get("rotations", ()):
        feature = spec["action"] if each["feature"] is None else spec["observations"][each["feature"]]
        feature.setdefault("rotations", []).append({"start": each["start"], "kind": each["kind"]})
    images, vectors = (
        [name for name, feature in spec["observations"].items() if feature["kind"] == kind]
        for kind in ("image", "vector")
    )
    in_frame = bool(scene and model["body_frame"])
    reach = scene["reach"] if scene and model["relative_actions"] else None
    offsets = {"feature": vectors[0], "start": 0, "stop": 2} if reach else anchor
    codecs = [{"kind": "offsets", **offsets}] if offsets else []
    codecs += [{"kind": "rotations"}] * bool(spec["action"].get("rotations"))
    codecs += [
        {"kind": "scale", "by": reach or ("spread" if anchor else "range")},
        *[{"kind": "body-frame"}] * in_frame,
    ]
    objective = {"kind": model["objective"], "sampler": model["sampler"], "sampling_steps": model["sampling_steps"]}
    training = old.get("training", {})
    while "started_from" in training:
        training = training["started_from"]
    recipe = {"preset": training.get("settings", {}).get("preset", "notebook"), "objective": model["objective"]}
    environment = (old.get("environment") or {}).get("id")
    return old | {
        "encoders": _encoders(model, images, vectors, spec["obs_horizon"], scene, anchor),
        "condition": _condition(model),
        "denoiser": {"kind": model["denoiser"], **_denoiser(model)},
        "objective": objective | {"noise_levels": model["diffusion_steps"], "clip": not offsets},
        "codecs": codecs,
        "chooser": old.get("chooser") and _chooser(old["chooser"], {"features": vectors[:1], "scene": scene}, in_frame),
        "layout_task": "pusht" if scene or (environment in _PUSHT and _has_pusht_names(spec)) else None,
        "recipe": recipe | {name: model[name] for name in _RECIPE},
    }


def config_from_2(old: Plain) -> Plain:
    """Convert a config of format 2, whose hand encoder had an older kind of landmarks and no random backgrounds."""
    hand = {"landmarks": 0, "other_rooms": 0}
    encoders = [
        each | hand | {"bump_landmarks": each.get("landmarks", 0)} if each["kind"] == "hand" else each
        for each in old["encoders"]
    ]
    return old | {"encoders": encoders}


def with_todays_landmarks(config: PolicyConfig) -> PolicyConfig:
    """Switch a format 2 config to the current camera landmarks, which fine-tuning then fits to its frames."""
    encoders = (
        replace(each, landmarks=each.bump_landmarks, bump_landmarks=0)
        if isinstance(each, HandConfig) and each.bump_landmarks
        else each
        for each in config.encoders
    )
    return replace(config, encoders=tuple(encoders))


def described_from_1(config: PolicyConfig, old: Plain, tensors: Mapping[str, Tensor]) -> PolicyConfig:
    """Fill in a format 1 policy's robot profile, as far as its stored normalisation statistics allow."""
    scalings = {name: each.numpy() for name, each in tensors.items() if name.endswith((".centre", ".half_range"))}
    anchors = [(anchor["feature"], anchor["start"], anchor["stop"])] if (anchor := old.get("anchor")) else []
    spec = with_recovered_profile(config.spec, scalings, anchors, config.training, planar=bool(old.get("scene")))
    return replace(config, spec=spec)


def _has_pusht_names(spec: Plain) -> bool:
    observed = list(spec["observations"]) in (["image", "agent_pos"], ["state"])
    return observed and spec["action"].get("names") == ["target_x", "target_y"]


def _encoders(
    model: Plain, images: list[str], vectors: list[str], steps: int, scene: Plain | None, anchor: Plain | None
) -> list[Plain]:
    if scene and model["body_frame"]:
        locator = {"locator_width": model["locator_width"], "image_size": model["image_size"]}
        return [{"kind": "body", "features": [vectors[0], *images], "scene": scene, **locator}]
    camera = {"kind": model["encoder"]} | {name: model[name] for name in ("image_size", "crop_ratio", "colour_jitter")}
    levels = "signed" if model["signed_images"] else "inverted" if scene and scene["white_background"] else "unit"
    camera |= _camera(model) | {"levels": "imagenet" if model["encoder"] == "pretrained" else levels}
    encoders = [camera | {"features": [name]} for name in images]
    cameras = dict.fromkeys(images, (model["keypoints"] or 256) * (1 if model["latest_frame_only"] else steps))
    if scene and model["relative_points"]:
        return [*encoders, {"kind": "planar", "features": vectors[:1], "scene": scene, "cameras": cameras}]
    encoders += [{"kind": "vector", "features": [name], "squashed": False} for name in vectors]
    if model["motion"] and vectors and steps > 1:
        encoders.append({"kind": "motion", "features": vectors})
    if anchor and images and model["relative_points"] and model["encoder"] == "compact":
        encoders.append({"kind": "relative-points", "features": [anchor["feature"]], "cameras": cameras, **anchor})
    return encoders


def _camera(model: Plain) -> Plain:
    channels = {"channels": model["encoder_width"]} if model["encoder"] == "compact" else {}
    return channels | {name: model[name] for name in ("keypoints", "latest_frame_only")}


def _condition(model: Plain) -> Plain:
    by_step = not model["latest_frame_only"]
    return {"width": model["condition_width"], "layers": model["condition_layers"], "by_step": by_step}


def _denoiser(model: Plain) -> Plain:
    if model["denoiser"] == "transformer":
        return {name: model[f"transformer_{name}"] for name in ("width", "layers", "dropout")}
    names = ["widths", "kernel_size", "time_size", *["token_steps"] * (model["denoiser"] == "compact")]
    return {name: model[name] for name in names}


def _chooser(old: Plain, body: Plain, in_frame: bool) -> Plain:
    new: Plain = {"encoders": [{"kind": "body-details", **body}] * in_frame}
    if contacts := old.get("contacts"):
        new["describer"] = {"kind": "contacts", "reach": body["scene"]["reach"], **contacts}
    if team := old.get("team"):
        vectors = [name for name in team["extras"] if name not in team["places"]]
        encoders = [{"kind": "vector", "features": [name], "squashed": True} for name in vectors]
        places = body | {"kind": "body-partners", "features": body["features"] + team["places"]}
        new["team"] = team | {"encoders": encoders + [places] * bool(team["places"])}
    return old | new


def settings_from_1(old: Plain) -> Plain:
    """Convert the settings of `train` that a run folder of format 1 stored."""
    parts = {"condition": _condition(old), "denoiser": _denoiser(old)}
    if old["encoder"] != "none":
        parts |= {"body": {"locator_width": old["locator_width"]}} if old["body_frame"] else {"encoder": _camera(old)}
    fields = {f"{part}.{name}": value for part, values in parts.items() for name, value in values.items()}
    return old | {"set": fields, "auxiliary_batch_size": old["locator_batch_size"], "trim_idle": False}


def current_weights(tensors: Mapping[str, Tensor], config: PolicyConfig) -> dict[str, Tensor]:
    """Rename the tensors of format 1, and return any others as they are.

    The format is detected from the keys, because an interrupted save can leave new weights beside an old config.
    """
    if "action_scaler.centre" not in tensors:
        return dict(tensors)
    last, cameras = len(config.encoders) - 1, len(config.spec.images)
    scale = [codec.kind for codec in config.codecs].index("scale")
    names = {
        r"observer\.cameras\.(\d+)\.encoder": r"encoders.\1.backbone",
        r"observer\.camera\.encoder": "encoders.0.backbone",
        **{rf"observer\.scalers\.{n}\b": f"encoders.{cameras + n}.scaling" for n in range(len(config.spec.vectors))},
        r"observer\.motion_scaler": f"encoders.{len(config.spec.observations)}.scaling",
        r"observer\.anchor_scaler": f"encoders.{last}.scaling",
        r"observer\.projection": f"encoders.{last}.projection",
        "locator": "encoders.0.locator",
        "action_scaler": f"codecs.{scale}.scaling",
        r"partners\.scalers\.(\d+)": r"partners.\1.scaling",
        r"(?!chooser|partners)": "proposer." * bool(config.chooser),
    }
    weights = dict(tensors)
    if not isinstance(unit := vars(config.codecs[scale])["by"], str):  # The stored scaling was not used.
        weights["action_scaler.centre"] = torch.zeros(config.sample_size)
        weights["action_scaler.half_range"] = torch.full((config.sample_size,), unit)
    for old, new in names.items():
        weights = {re.sub(f"^{old}", new, key): value for key, value in weights.items()}
    return weights
