"""Which columns are observed, and which are the action, when no task says so or the user does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from diffusion_policy.datasets.columns import roles
from diffusion_policy.datasets.columns.action_parts import one_encoding
from diffusion_policy.datasets.instructed import has_several, read_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.selection import Part, Selection, listing, select
from diffusion_policy.spec import INSTRUCTION, SENSORS, Feature


@dataclass(frozen=True)
class View:
    """A feature, and the part of a dataset that it comes from."""

    selection: Selection
    feature: Feature
    angles: tuple[int, ...] = ()
    """Entries that the environment gives from 0 to 2 pi, however the data has them."""

    def read(self, source: EpisodeSource) -> np.ndarray:
        return self.wrap(self.selection.take(source.read_all))

    def wrap(self, values: np.ndarray) -> np.ndarray:
        """Changes `values`, (steps, n)."""
        for entry in self.angles:
            values[(values[:, entry] < 0) | (values[:, entry] > math.tau), entry] %= math.tau
        return values


@dataclass(frozen=True)
class Layout:
    observations: dict[str, View]
    action: View
    extras: dict[str, View] = field(default_factory=dict)
    """Recorded facts that only training may read, such as an object's pose."""
    task: str | None = None
    """The task whose own features these are."""


def describe_columns(source: EpisodeSource) -> str:
    return listing({name: column.shape for name, column in source.columns.items()})


def view_of(source: EpisodeSource, text: str) -> View:
    """The feature that a selection, such as `state[0:2]`, makes of the data."""
    if text in source.doubtful:
        source.take_as_image(text)
    elif text in source.columns and source.columns[text].kind == "other":
        source.take_as_ranged(text)
    if source.columns[text].kind == "text" if text in source.columns else text == INSTRUCTION:
        return View(Selection((Part(text),), ()), Feature("text", (), read_instructions(source, text).distinct))
    selection = select(text, {name: column.shape for name, column in source.columns.items()}, str(source.path))
    columns = [source.columns[part.key] for part in selection.parts]
    if (kind := columns[0].kind) == "other" or any(column.kind == "other" for column in columns):
        raise DataError(
            f"{text!r} in {source.path} is no vector, RGB image, depth, point cloud or text. Choose another column."
        )
    names = [
        name
        for part, column in zip(selection.parts, columns, strict=True)
        for name in (column.names or ())[part.entries]
    ]
    if kind != "vector":
        return View(selection, Feature(kind, selection.shape))
    return View(
        selection, Feature("vector", selection.shape, tuple(names) if len(names) == selection.shape[0] else None)
    )


def default_action(source: EpisodeSource) -> str:
    """The selection that is the action by the format's own rules or by its name."""
    keys = source.action_keys
    if keys and not {"action", "actions"} <= set(keys):
        sizes = {key: source.columns[key].shape[0] for key in keys}
        if len(kept := one_encoding(sizes)) < len(keys):
            raise DataError(
                f"{source.path} holds its action in several encodings, and a robot takes one: "
                f"{listing({key: (size,) for key, size in sizes.items()})}. Choose the columns that yours takes, "
                f"such as --action {'+'.join(kept)}"
            )
        return "+".join(keys)
    for key in {"action", "actions"}.intersection(source.columns).difference(keys):
        if len(shape := source.columns[key].shape) > 1:
            raise DataError(
                f"{key!r} of {source.path} has rows of shape {shape}, which could be several arms or several steps. "
                "Store one vector a step, or choose another column with --action."
            )
    vectors = {name: column.shape for name, column in source.columns.items() if column.kind == "vector"}
    candidates = {
        name: shape for name, shape in vectors.items() if name in keys or not (keys or name in source.bookkeeping)
    }
    problem = "has an ambiguous action" if keys else "has no vector column 'action'"
    raise DataError(f"{source.path} {problem}. Choose it with --action, from {listing(candidates or vectors)}.")


def chosen_layout(source: EpisodeSource, observe: Sequence[str], action: Sequence[str], *, images: bool) -> Layout:
    """Without `observe`: every vector, with `images` every sensor, and the instruction if there are several.

    The action and the bookkeeping are left out.
    """
    action_view = view_of(source, "+".join(action) or default_action(source))
    if action_view.feature.kind != "vector":
        raise SettingsError(f"The action {str(action_view.selection)!r} is not a vector. Give --action one.")
    unobserved = source.bookkeeping if images else source.bookkeeping - roles.privileged(source.columns)
    taken = {part.key for part in action_view.selection.parts} | set(source.action_keys) | unobserved
    kinds = ("vector", *SENSORS) if images else ("vector",)
    usable = [name for name, column in sorted(source.columns.items()) if column.kind in kinds and name not in taken]
    seeing = any(source.columns[name].kind in SENSORS for name in usable)
    if images and not (observe or seeing) and (doubtful := sorted(source.doubtful - taken)):
        raise DataError(
            f"{doubtful[0]!r} of {source.path} may be a camera or other numbers, and the policy would be blind without "
            f"it. List what to observe, with it or without: --observe {' '.join([*doubtful, *usable])}"
        )
    views: dict[str, View] = {}
    if usable and not observe and INSTRUCTION not in usable and has_several(source):
        usable.append(INSTRUCTION)
    for word in observe or usable:
        name, _, text = word.partition("=") if "=" in word and word not in source.columns else (word, "", word)
        if not name or name in views:
            raise SettingsError(f"{word!r} has no name, or one that is taken. Write each as NAME=COLUMN, once.")
        views[name] = view_of(source, text)
        if views[name].feature.kind not in (*kinds, "text"):
            raise SettingsError(f"{text!r} comes from a camera, and this preset has no encoder. Use --preset arm.")
    if len(told := [name for name, view in views.items() if view.feature.kind == "text"]) > 1:
        raise SettingsError(f"{told[0]!r} and {told[1]!r} are both text, and a policy takes one instruction. Keep one.")
    if len(views) == len(told):
        raise DataError(
            f"{source.path} has no {'image or ' * images}vector column to observe, only {describe_columns(source)}. "
            "Choose one with --observe, or add one."
        )
    return Layout(views, action_view)


def describe_layout(source: EpisodeSource, layout: Layout) -> str:
    def described(name: str, view: View) -> str:
        origin = "" if str(view.selection) == name else f" = {view.selection}"
        size = f"({len(view.feature.names or ())} instructions)" if view.feature.kind == "text" else view.feature.shape
        return f"{name}{origin} {size}"

    views = [*layout.observations.values(), layout.action]
    ignored = sorted(source.columns.keys() - {part.key for view in views for part in view.selection.parts})
    observed = ", ".join(described(name, view) for name, view in layout.observations.items())
    action = described("action", layout.action)
    text = f"Observing {observed}. Predicting {action}. Ignoring {', '.join(ignored) or 'nothing'}."
    if withheld := sorted(roles.labels(ignored) | roles.privileged(source.bookkeeping.intersection(ignored))):
        text += f" A running robot lacks labels and privileged state: {', '.join(withheld)}. --observe can name them."
    return text
