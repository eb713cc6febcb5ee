"""Choosing the columns that a policy observes and predicts, from the user's flags or by default, without a task.

It also reads the columns that say what the robot was told, and when a person had taken over from a policy.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from diffusion_policy.datasets.columns import Texts, label_keys, one_encoding, privileged_keys
from diffusion_policy.datasets.source import EpisodeSource, is_trial_data
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.errors import DataError, SettingsError, some
from diffusion_policy.runtime.instructions import fault_of
from diffusion_policy.runtime.selection import Selection, Slice, listing, select
from diffusion_policy.spec import INSTRUCTION, SENSORS, Feature

MOST_INSTRUCTIONS = 5000


@dataclass(frozen=True)
class ColumnView:
    """One observation or action of a policy (`feature`), and the dataset columns that it is read from (`selection`)."""

    selection: Selection
    feature: Feature
    angles: tuple[int, ...] = ()
    """The entries that the environment reports from 0 to 2 pi, whatever range the data uses."""

    def read(self, source: EpisodeSource) -> np.ndarray:
        return self.wrap(self.selection.take(source.read_all))

    def wrap(self, values: np.ndarray) -> np.ndarray:
        """Wrap the `angles` of `values` (steps, n) into 0 to 2 pi, in place."""
        for entry in self.angles:
            values[(values[:, entry] < 0) | (values[:, entry] > math.tau), entry] %= math.tau
        return values


@dataclass(frozen=True)
class Layout:
    """Where in a dataset each observation and the action come from."""

    observations: dict[str, ColumnView]
    action: ColumnView
    extras: dict[str, ColumnView] = field(default_factory=dict)
    """Extra columns that training may read but the policy does not observe, such as an object's pose."""
    task: str | None = None
    """The name of the task that defines these features, if one does."""


def describe_columns(source: EpisodeSource) -> str:
    return listing({name: column.shape for name, column in source.columns.items()})


def view_of(source: EpisodeSource, text: str) -> ColumnView:
    """Resolve a selection such as `state[0:2]` against the dataset's columns. Raises if a policy cannot use it."""
    if text in source.doubtful:
        source.take_as_image(text)
    elif text in source.columns and source.columns[text].kind == "other":
        source.take_as_range_data(text)
    if source.columns[text].kind == "text" if text in source.columns else text == INSTRUCTION:
        return ColumnView(Selection((Slice(text),), ()), Feature("text", (), read_instructions(source, text).distinct))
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
        return ColumnView(selection, Feature(kind, selection.shape))
    return ColumnView(
        selection, Feature("vector", selection.shape, tuple(names) if len(names) == selection.shape[0] else None)
    )


def default_action(source: EpisodeSource) -> str:
    """The default for --action: the declared or name-matched action columns, joined by "+". Raises if ambiguous."""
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
    """The layout that --observe and --action choose.

    The default is to observe every vector, with `images` every sensor, and the instruction if there are several. The
    action and the bookkeeping columns are left out.
    """
    action_view = view_of(source, "+".join(action) or default_action(source))
    if action_view.feature.kind != "vector":
        raise SettingsError(f"The action {str(action_view.selection)!r} is not a vector. Give --action one.")
    unobserved = source.bookkeeping if images else source.bookkeeping - privileged_keys(source.columns)
    taken = {part.key for part in action_view.selection.parts} | set(source.action_keys) | unobserved
    kinds = ("vector", *SENSORS) if images else ("vector",)
    usable = [name for name, column in sorted(source.columns.items()) if column.kind in kinds and name not in taken]
    has_sensor = any(source.columns[name].kind in SENSORS for name in usable)
    if images and not (observe or has_sensor) and (doubtful := sorted(source.doubtful - taken)):
        raise DataError(
            f"{doubtful[0]!r} of {source.path} may be a camera or other numbers, and the policy would be blind without "
            f"it. List what to observe, with it or without: --observe {' '.join([*doubtful, *usable])}"
        )
    views: dict[str, ColumnView] = {}
    if usable and not observe and INSTRUCTION not in usable and has_several_instructions(source):
        usable.append(INSTRUCTION)
    for word in observe or usable:
        name, _, text = word.partition("=") if "=" in word and word not in source.columns else (word, "", word)
        if not name or name in views:
            raise SettingsError(f"{word!r} has no name, or one that is taken. Write each as NAME=COLUMN, once.")
        views[name] = view_of(source, text)
        if views[name].feature.kind not in (*kinds, "text"):
            raise SettingsError(f"{text!r} comes from a camera, and this preset has no encoder. Use --preset arm.")
    if len(texts := [name for name, view in views.items() if view.feature.kind == "text"]) > 1:
        raise SettingsError(
            f"{texts[0]!r} and {texts[1]!r} are both text, and a policy takes one instruction. Keep one."
        )
    if len(views) == len(texts):
        raise DataError(
            f"{source.path} has no {'image or ' * images}vector column to observe, only {describe_columns(source)}. "
            "Choose one with --observe, or add one."
        )
    return Layout(views, action_view)


def describe_layout(source: EpisodeSource, layout: Layout) -> str:
    def described(name: str, view: ColumnView) -> str:
        origin = "" if str(view.selection) == name else f" = {view.selection}"
        size = f"({len(view.feature.names or ())} instructions)" if view.feature.kind == "text" else view.feature.shape
        return f"{name}{origin} {size}"

    views = [*layout.observations.values(), layout.action]
    ignored = sorted(source.columns.keys() - {part.key for view in views for part in view.selection.parts})
    observed = ", ".join(described(name, view) for name, view in layout.observations.items())
    action = described("action", layout.action)
    text = f"Observing {observed}. Predicting {action}. Ignoring {', '.join(ignored) or 'nothing'}."
    if withheld := sorted(label_keys(ignored) | privileged_keys(source.bookkeeping.intersection(ignored))):
        text += f" A running robot lacks labels and privileged state: {', '.join(withheld)}. --observe can name them."
    return text


def has_several_instructions(source: EpisodeSource) -> bool:
    """Whether the dataset has more than one distinct instruction."""
    texts = source.instructions()
    return texts is not None and sum(map(bool, texts.merged().distinct)) > 1


def read_instructions(source: EpisodeSource, key: str = INSTRUCTION) -> Texts:
    """Read the text column `key`, or by default the dataset's instructions, and check that each can be embedded."""
    own = key == INSTRUCTION or key not in source.columns
    texts = source.instructions() if own else source.read_text(key)
    if texts is None:
        raise DataError(
            f"{source.path} does not say what its task is. Give it a text column {INSTRUCTION!r}, or give the text: "
            "--instructions in train, or --instruction in eval."
        )
    texts = texts.merged()
    if len(texts.distinct) > MOST_INSTRUCTIONS:
        raise DataError(
            f"{source.path} has {len(texts.distinct):,} instructions, past the limit of {MOST_INSTRUCTIONS:,}. Choose "
            "some episodes with --episodes, or list what to observe with --observe."
        )
    for number, text in enumerate(texts.distinct):
        if fault := fault_of(text):
            indices = np.searchsorted(source.episode_ends, np.flatnonzero(texts.numbers == number), side="right")
            episodes = np.unique(source.episode_numbers[indices]).tolist()
            raise DataError(
                f"The instruction of episodes {some(episodes)} in {source.path} {fault}. Add --skip-episodes "
                f"{as_ranges(episodes)}, or list what to observe with --observe, without {key!r}."
            )
    return texts


_INTERVENTION = re.compile(r"(.+[./])?(is_)?intervention")


def intervention_key(part: EpisodeSource) -> str | None:
    return next(filter(_INTERVENTION.fullmatch, sorted(part.columns, key=len)), None)


def interventions(source: EpisodeSource) -> np.ndarray:
    """Whether a person had taken over at each step, bool (steps,). False in a joined dataset without the column."""
    flags = []
    for part in source.parts:
        key = intervention_key(part)
        if key and (part.columns[key].kind, part.columns[key].shape) != ("vector", (1,)):
            raise DataError(f"{key!r} of {part.path} is not one flag a step. Store it so, or give it another name.")
        flags.append(part.read_all(key)[:, 0] != 0 if key else np.zeros(part.steps, bool))
    return np.concatenate(flags)


def trial_steps(source: EpisodeSource) -> np.ndarray:
    """Whether each step comes from a recorded trial, bool (steps,)."""
    return np.repeat([is_trial_data(part) for part in source.parts], [part.steps for part in source.parts])


def without_corrected_steps(source: EpisodeSource) -> np.ndarray:
    """A mask, bool (steps,), that drops the policy's own steps in the episodes where a person corrected it."""
    taken_over, lengths = interventions(source), np.diff(source.episode_ends, prepend=0)
    return taken_over | ~np.repeat(np.logical_or.reduceat(taken_over, source.episode_ends - lengths), lengths)
