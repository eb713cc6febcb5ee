"""The root attributes in which a zarr keeps what other formats declare: rate, names, roles and the split."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusion_policy.datasets.columns.ranging import by_shape
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.datasets.source import Column, EpisodeSource

_KEYS = ("fps", "names", "action_keys", "bookkeeping", "validation_episodes", "depth")


def to_attributes(source: EpisodeSource, keys: list[str]) -> dict[str, Any]:
    """The attributes of a copy of `source` that has the columns `keys`."""
    declared = {
        "fps": source.fps,
        "names": {key: names for key in keys if (names := source.columns[key].names)} or None,
        "action_keys": source.action_keys,
        "bookkeeping": sorted(source.bookkeeping.intersection(keys)),
        "validation_episodes": source.validation_episodes,
        "depth": [key for key in keys if source.columns[key].kind == "depth"] or None,
    }
    others = {key: value for key, value in source.attributes.items() if key not in _KEYS}
    return others | {key: value for key, value in declared.items() if value is not None}


def from_attributes(
    attributes: Mapping[str, Any], columns: Mapping[str, Column], episodes: int, path: Path
) -> tuple[dict[str, Column], dict[str, Any]]:
    """The columns with their names, and the keyword arguments of `EpisodeSource`."""
    vectors = {key: column.shape[0] for key, column in columns.items() if column.kind == "vector"}
    fps, names, actions, bookkeeping, validation, depth = (attributes.get(key) for key in _KEYS)
    fits = {
        "fps": valid_fps(fps) is not None,
        "names": isinstance(names, dict)
        and all(_list_of(str, each) and len(each) == vectors.get(key) for key, each in names.items()),
        "action_keys": _list_of(str, actions) and vectors.keys() >= set(actions or ()),
        "bookkeeping": _list_of(str, bookkeeping),
        "validation_episodes": _list_of(int, validation) and all(0 <= each < episodes for each in validation or ()),
        "depth": _list_of(str, depth) and all(key in columns and by_shape(columns[key].shape) for key in depth or ()),
    }
    declared = {key: attributes[key] for key in _KEYS if fits[key]}
    declared["warnings"] = [
        f"The attribute '{key}' of {path} does not fit its arrays, and is ignored. Correct it, or remove it."
        for key in _KEYS
        if not fits[key] and attributes.get(key) is not None
    ]
    named = {key: replace(columns[key], names=tuple(each)) for key, each in declared.pop("names", {}).items()}
    ranged = {key: Column(*found) for key in declared.pop("depth", ()) if (found := by_shape(columns[key].shape))}
    return {**columns, **named, **ranged}, declared


def _list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(each) is kind for each in value)
