"""Which columns are observed, and which are the action, when no task says so or the user does."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from diffusion_policy.datasets import columns as roles
from diffusion_policy.datasets.columns import Texts
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.errors import DataError, SettingsError, some
from diffusion_policy.runtime.instructions import fault_of
from diffusion_policy.spec import INSTRUCTION, SENSORS, Feature, Selection, Slice, listing, select

# MERGED Where a dataset says what the robot was told to do.


MOST_INSTRUCTIONS = 5000


def has_several(source: EpisodeSource) -> bool:
    told = source.instructions()
    return told is not None and sum(map(bool, told.merged().distinct)) > 1


def read_instructions(source: EpisodeSource, key: str = INSTRUCTION) -> Texts:
    """Of a text column or, by default, the dataset's own. Each is fit to be embedded."""
    own = key == INSTRUCTION or key not in source.columns
    told = source.instructions() if own else source.read_text(key)
    if told is None:
        raise DataError(
            f"{source.path} does not say what its task is. Give it a text column {INSTRUCTION!r}, or give the text: "
            "--instructions in train, or --instruction in eval."
        )
    told = told.merged()
    if len(told.distinct) > MOST_INSTRUCTIONS:
        raise DataError(
            f"{source.path} has {len(told.distinct):,} instructions, past the limit of {MOST_INSTRUCTIONS:,}. Choose "
            "some episodes with --episodes, or list what to observe with --observe."
        )
    for number, text in enumerate(told.distinct):
        if fault := fault_of(text):
            places = np.searchsorted(source.episode_ends, np.flatnonzero(told.numbers == number), side="right")
            episodes = np.unique(source.episode_numbers[places]).tolist()
            raise DataError(
                f"The instruction of episodes {some(episodes)} in {source.path} {fault}. Add --skip-episodes "
                f"{as_ranges(episodes)}, or list what to observe with --observe, without {key!r}."
            )
    return told


# MERGED Telling the parts of one action, which are joined, from several encodings of one command, which must not be.


_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_JOINTS = {"joint", "joints", "q", "qpos", "qvel", "dq", "motor", "motors"}
_POSE = {"cartesian", "cart", "ee", "eef", "tcp", "end", "endeffector", "endpose", "tool", "pose", "poses", "twist"}
_TRANSLATION = {"xyz", "translation", "trans"}
_POSITION = {"pos", "position", "positions"}
_ROTATION = {"rot", "rotation", "rotvec", "ori", "orientation", "quat", "quaternion", "euler", "rpy", "axis"}
_DERIVED = {"delta", "deltas", "rel", "relative", "diff", "step", "vel", "velocity", "velocities", "speed", "twist"}
_DERIVED |= {"qvel", "dq", "torque", "torques", "effort", "efforts"}
_FILLERS = {"action", "actions", "arm", "arms", "target", "targets", "goal", "cmd", "command", "desired", "abs"}
_FILLERS |= {"absolute", "angle", "angles", "state", "world", "vector", "matrix", "6d", "ortho6", "xyzw", "wxyz"}
_ENCODING = _JOINTS | _POSE | _TRANSLATION | _POSITION | _ROTATION | _DERIVED | _FILLERS


@dataclass(frozen=True)
class Command:
    """What a column's name says that it commands."""

    limb: frozenset[str]
    """The words that are left without those for the side and the encoding, such as `gripper`. An arm has none."""
    side: str | None
    moves: frozenset[str]
    """`translation`, `rotation` or both."""
    preference: tuple[bool, bool]
    """Lower for the encoding to suggest: positions before steps, and then joints before poses."""

    def overlaps(self, other: "Command") -> bool:
        same_side = self.side == other.side or None in (self.side, other.side)
        return self.limb == other.limb and same_side and bool(self.moves & other.moves)


def one_encoding(sizes: Mapping[str, int]) -> list[str]:
    """The columns, of these sizes, without those that command again what another one does. They keep their order."""
    commands = {key: _command(key, size) for key, size in sizes.items()}
    kept: list[str] = []
    for key in sorted(commands, key=lambda key: commands[key].preference):
        if not any(commands[key].overlaps(commands[other]) for other in kept):
            kept.append(key)
    return [key for key in sizes if key in kept]


def _command(key: str, size: int) -> Command:
    spaced = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+", " ", key).lower().replace("end effector", "eef")
    )
    # In `ee_to_base_pose` and `pose_in_camera_frame`, the base and the camera are frames, and are not commanded.
    words = set(re.sub(r"\b(to|in|wrt) \w+( frame)?|\w+ frame\b", "", spaced.replace("rot6d", "rot")).split())
    limb = words - _ENCODING - _SIDES.keys()
    if words & _POSE and size >= 3:
        limb -= {"hand", "gripper", "wrist"}  # It is the arm that carries these to a pose.
    # More than three numbers are a whole pose or joint angles, even under the name "position".
    translates = words & _TRANSLATION or (size <= 3 and not words & (_JOINTS | _ROTATION))
    moves = {"translation"} if translates else set()
    if words & _ROTATION:
        moves |= {"rotation", "translation"} if words & _POSITION else {"rotation"}
    return Command(
        frozenset(limb),
        next((_SIDES[word] for word in sorted(words) if word in _SIDES), None),
        frozenset(moves or {"translation", "rotation"}),
        (bool(words & _DERIVED), bool(words & _POSE or moves)),
    )


@dataclass(frozen=True)
class ColumnView:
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
    observations: dict[str, ColumnView]
    action: ColumnView
    extras: dict[str, ColumnView] = field(default_factory=dict)
    """Recorded facts that only training may read, such as an object's pose."""
    task: str | None = None
    """The task whose own features these are."""


def describe_columns(source: EpisodeSource) -> str:
    return listing({name: column.shape for name, column in source.columns.items()})


def view_of(source: EpisodeSource, text: str) -> ColumnView:
    """The feature that a selection, such as `state[0:2]`, makes of the data."""
    if text in source.doubtful:
        source.take_as_image(text)
    elif text in source.columns and source.columns[text].kind == "other":
        source.take_as_ranged(text)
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
    views: dict[str, ColumnView] = {}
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
    def described(name: str, view: ColumnView) -> str:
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
