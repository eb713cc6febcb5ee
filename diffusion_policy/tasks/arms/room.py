"""Visual changes to a scene since the demonstrations: the camera, clutter, the table's colour, light and noise.

Only what the cameras see changes, never the physics or the start. Each change has a random stream of its own, so an
episode with all of them has the same camera, clutter, table and light as the episodes with one.
"""

import colorsys
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.tasks.arms import import_mujoco

# The sizes of a `Nudge`.
SHIFT_M = 0.01
TURN_DEGREES = 1.0
LIGHT_CHANGE = 0.2
NOISE_LEVELS = 5.0
"""The standard deviation of a nudged camera's sensor noise, in levels out of 255."""

ALL = "all"
CHANGES_IN_ALL = ("camera", "clutter", "table", "light")
CAMERA_MOVES = {"camera": (0.05, 5.0), "camera-far": (0.1, 10.0)}
"""How far every fixed camera is moved, in metres, and turned, in degrees. The seed chooses only the directions."""
CHANGES = {
    "camera": "Every fixed camera is moved by 5 cm and turned by 5 degrees, in random directions.",
    "camera-far": "The same, by 10 cm and 10 degrees.",
    "clutter": "Four boxes, balls or cylinders of 4 to 8 cm, in any colour but red, stand on the table at least 14 cm "
    "from the hands, the objects and the goal.",
    "table": "The table and the floor each take a plain random colour.",
    "light": "Each lamp is turned by up to 45 degrees, and one casts shadows. The light is 0.5 to 1.4 times as bright, "
    "and warmer or colder.",
    ALL: "The camera (by 5 cm and 5 degrees), the clutter, the table and the light, all at once.",
}
CLUTTER_COUNT, CLUTTER_SIZES_M, CLEARANCE_M = 4, (0.04, 0.08), 0.14
CLUTTER_HUES = (0.1, 0.85)
"""The hues of clutter run from orange to violet, on a colour wheel that has red at 0 and 1."""
PLACING_ATTEMPTS = 1000
LAMP_TURN_DEGREES, BRIGHTNESS = 45.0, (0.5, 1.4)
WARMTH = 0.2
"""The largest colour shift of the light: red changes by up to this fraction, and blue by the opposite amount."""


@dataclass(frozen=True)
class Room:
    """The visual changes applied to every episode: `changes` has keys of `CHANGES`, and `nudged` adds a `Nudge`."""

    changes: frozenset[str] = frozenset()
    nudged: bool = False


STANDARD_ROOM = Room()


def parse_changes(given: object) -> frozenset[str]:
    """Read the `changed` option of an environment: a name in `CHANGES`, or a list of them."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) and name in CHANGES for name in names):
        raise SettingsError(f"In --env-kwargs, changed is {given!r}. Use one of {', '.join(CHANGES)}, or a list.")
    changes = {change for name in names for change in (CHANGES_IN_ALL if name == ALL else [name])}
    return frozenset(changes - {"camera"} if "camera-far" in changes else changes)


def room_of_demonstration(number: int, moved: bool) -> Room:
    """Return the room of demonstration `number`. With `moved`, every second one has its camera moved at random."""
    return Room(frozenset({"camera"})) if moved and number % 2 else STANDARD_ROOM


class Workspace(NamedTuple):
    """The rectangle, in world x and y, in which clutter may be placed at the start of an episode."""

    low_m: tuple[float, float]
    high_m: tuple[float, float]
    keep_clear_m: np.ndarray
    """The positions of the hands, the objects and the goal, (points, 2 or 3)."""


class Clutter(NamedTuple):
    shape: int
    """MuJoCo's number for a box, a sphere or a cylinder."""
    half_sizes_m: np.ndarray
    centre_m: np.ndarray
    rgba: np.ndarray


class Nudge:
    """A small change to one episode's camera pose, brightness and noise. Sizes are fixed; directions are random."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        generator = np.random.default_rng([seed, 1])  # Not the stream that places the objects.
        self.shift_m = SHIFT_M * _direction(generator)
        self.turn = _rotation(_direction(generator), TURN_DEGREES)
        self.light = 1 + LIGHT_CHANGE * generator.choice([-1, 1])
        """A gain on the frame. Brighter lamps would do less, because OpenGL caps the light on a surface."""

    def degrade(self, frame: np.ndarray, step: int, camera: int) -> np.ndarray:
        """Apply the gain and the noise to a frame. A step's noise does not depend on which other steps were drawn."""
        noise = np.random.default_rng([self._seed, 2, step, camera]).standard_normal(frame.shape, np.float32)
        return np.rint(self.light * frame + NOISE_LEVELS * noise).clip(0, 255).astype(np.uint8)


class Appearance:
    """The visual changes of a `Room` as sampled for one episode. Create it just after the reset, before any step."""

    def __init__(self, room: Room, seed: int, model: Any, data: Any, workspace: Workspace) -> None:
        self._model, self._data = model, data
        # Streams 1 and 2 are the nudge's.
        camera, clutter, table, light = (np.random.default_rng([seed, stream]) for stream in (3, 4, 5, 6))
        self.nudge = Nudge(seed) if room.nudged else None
        self.shadows = "light" in room.changes
        self.clutter = [*_scatter(clutter, model, data, workspace)] if "clutter" in room.changes else []
        self.camera_move: tuple[np.ndarray, np.ndarray] | None = None
        """The shift (3,) in metres and the rotation (3, 3) of every fixed camera, along the world's axes."""
        for name in room.changes & CAMERA_MOVES.keys():
            metres, degrees = CAMERA_MOVES[name]
            self.camera_move = metres * _direction(camera), _rotation(_direction(camera), degrees)
        self._scene_overrides = [*_recoloured(table, model)] if "table" in room.changes else []
        self._scene_overrides += _relit(light, model, data) if self.shadows else []

    def overrides(self, camera: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the arrays of the model and the data to overwrite while this camera draws, with their new values."""
        model, data = self._model, self._data
        moves = [(self.nudge.shift_m, self.nudge.turn)] if self.nudge else []
        if self.camera_move and not model.body_weldid[model.cam_bodyid[camera]]:
            moves.append(self.camera_move)
        position, axes = data.cam_xpos[camera], data.cam_xmat[camera].reshape(3, 3)
        for shift_m, turn in moves:
            position, axes = position + shift_m, turn @ axes
        return [*self._scene_overrides, (data.cam_xpos[camera], position), (data.cam_xmat[camera], axes.ravel())]


def _direction(random: np.random.Generator) -> np.ndarray:
    return (vector := random.normal(size=3)) / np.linalg.norm(vector)


def _rotation(axis: np.ndarray, degrees: float) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    return Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True).as_matrix()


def _table_geoms(model: Any) -> Collection[int]:
    """Find the table's geoms. robosuite's Can has only bins, which stand in for it; elsewhere a bin is left alone."""
    names = [model.body(body).name for body in range(model.nbody)]
    word = "table" if any(name.startswith("table") for name in names) else "bin"
    bodies = [body for body, name in enumerate(names) if name.startswith(word)]
    return np.flatnonzero(np.isin(model.geom_bodyid, bodies)).tolist()


def _scatter(random: np.random.Generator, model: Any, data: Any, workspace: Workspace) -> Iterator[Clutter]:
    """Place clutter where a ray from above first meets the table, so that none is inside a fixture or off the edge."""
    mujoco = import_mujoco()
    shapes = [mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CYLINDER]
    table, hit, above_m = _table_geoms(model), np.zeros(1, np.int32), 2.0
    drawn_groups = np.array([1, 1, 1, 0, 0, 0], np.uint8)
    placed: list[np.ndarray] = []
    for place in random.uniform(workspace.low_m, workspace.high_m, (PLACING_ATTEMPTS, 2)):
        if np.linalg.norm(workspace.keep_clear_m[:, :2] - place, axis=1).min() < CLEARANCE_M:
            continue
        drop_m = mujoco.mj_ray(model, data, [*place, above_m], [0, 0, -1], drawn_groups, 1, -1, hit)
        if hit[0] not in table or any(math.dist(place, other) < CLUTTER_SIZES_M[1] for other in placed):
            continue
        shape, half_m = shapes[random.integers(len(shapes))], random.uniform(*CLUTTER_SIZES_M) / 2
        colour = colorsys.hsv_to_rgb(random.uniform(*CLUTTER_HUES), random.uniform(0.2, 1), random.uniform(0.3, 1))
        yield Clutter(int(shape), np.full(3, half_m), np.append(place, above_m - drop_m + half_m), np.r_[colour, 1])
        placed.append(place)
        if len(placed) == CLUTTER_COUNT:
            return
    raise SettingsError("This task has no table with room for clutter. Leave clutter out of the changes.")


def _recoloured(random: np.random.Generator, model: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    colours, materials = model.geom_rgba.copy(), model.geom_matid.copy()
    floor = np.flatnonzero(model.geom_type == import_mujoco().mjtGeom.mjGEOM_PLANE)
    for geoms in (_table_geoms(model), floor):
        colours[geoms, :3], materials[geoms] = random.uniform(0.1, 0.9, 3), -1
    yield from [(model.geom_rgba, colours), (model.geom_matid, materials)]


def _relit(random: np.random.Generator, model: Any, data: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    gain = random.uniform(*BRIGHTNESS) * (1 + random.uniform(-WARMTH, WARMTH) * np.array([1, 0, -1]))
    headlight = model.vis.headlight
    powers = [model.light_ambient, model.light_diffuse, model.light_specular]
    powers += [headlight.ambient, headlight.diffuse, headlight.specular]
    directions = [
        _rotation(np.cross(direction, _direction(random)), random.uniform(0, LAMP_TURN_DEGREES)) @ direction
        for direction in data.light_xdir
    ]
    casts_shadows = np.arange(model.nlight) == random.integers(model.nlight)
    turned = [(data.light_xdir, np.array(directions)), (model.light_castshadow, casts_shadows)]
    return turned + [(power, power * gain) for power in powers]
