"""Rendering a MuJoCo scene on a CPU, where the cost depends on the number of triangles rather than of pixels.

There are no reflections or multisampling, and shadows only under the `light` change. Without shadows, two lossless
savings apply: geoms outside the view are culled, and a fixed camera renders static geoms once per episode.
"""

import atexit
import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusion_policy.tasks.arms import gl_context, import_mujoco
from diffusion_policy.tasks.arms.room import Appearance

MAX_GEOMS = 2000
HIDDEN_GROUP = 5
MAX_DEPTH_M = 6.0
SHADOW_MAP_PIXELS, SHADOW_REACH_M = 512, 1.5


@dataclass(frozen=True)
class RenderCamera:
    name: str
    height: int
    width: int
    upside_down: bool = False


class Renderer:
    """An offscreen renderer for one MuJoCo model, with an OpenGL context of its own."""

    def __init__(self, model: Any, data: Any, largest_side: int, hidden_groups: Collection[int] = ()) -> None:
        self._mujoco = mujoco = import_mujoco()
        self._model, self._data = model, data
        model.vis.quality.offsamples, model.vis.quality.shadowsize = 0, SHADOW_MAP_PIXELS
        model.vis.map.shadowclip = SHADOW_REACH_M / model.stat.extent
        model.vis.global_.offwidth = model.vis.global_.offheight = largest_side
        self._gl = [gl_context(largest_side, largest_side)]  # Its only reference: it is freed by being dropped.
        self._gl[0].make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self.close = weakref.finalize(self, _free, self._gl, self._context)
        atexit.register(self.close)  # This runs before EGL shuts down. The finaliser's own hook would run after.
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._option = mujoco.MjvScene(model, MAX_GEOMS), mujoco.MjvOption()
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._option.geomgroup[[*hidden_groups, HIDDEN_GROUP]] = False
        self._view = mujoco.MjvCamera()
        self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.start_episode(None)

    def start_episode(self, appearance: Appearance | None) -> None:
        self._appearance, self._shadows = appearance, bool(appearance and appearance.shadows)
        self._scene.flags[self._mujoco.mjtRndFlag.mjRND_SHADOW] = self._shadows
        self._backdrops: dict[RenderCamera, tuple[np.ndarray, np.ndarray] | None] = {}

    def draw(self, camera: RenderCamera) -> tuple[np.ndarray, np.ndarray]:
        """Return a uint8 (height, width, 3) frame, and its depth (height, width) in metres, which is 0 out of range."""
        model = self._model
        index = self._view.fixedcamid = model.camera(camera.name).id
        overrides = self._appearance.overrides(index) if self._appearance else []
        changed = [model.geom_group, *(array for array, _ in overrides)]
        saved = [array.copy() for array in changed]
        for array, values in overrides:
            array[:] = values
        if not self._shadows:
            model.geom_group[self._out_of_view(index, camera.width / camera.height)] = HIDDEN_GROUP
        frame, buffer = self._layered(camera, index)
        for array, values in zip(changed, saved, strict=True):
            array[:] = values
        near, far = model.stat.extent * model.vis.map.znear, model.stat.extent * model.vis.map.zfar
        depth = (near / (1 - buffer * (1 - near / far))).astype(np.float32)
        depth[depth > MAX_DEPTH_M] = 0
        upright = np.s_[:, ::-1] if camera.upside_down else np.s_[::-1]  # OpenGL starts at the bottom.
        return np.ascontiguousarray(frame[upright]), np.ascontiguousarray(depth[upright])

    def _out_of_view(self, index: int, aspect: float) -> np.ndarray:
        """Return a mask of the geoms whose bounding sphere is wholly outside the view. A plane has no such sphere."""
        model, data = self._model, self._data
        seen = (data.geom_xpos - data.cam_xpos[index]) @ data.cam_xmat[index].reshape(3, 3)
        slopes = math.tan(math.radians(model.cam_fovy[index]) / 2) * np.array([aspect, 1])
        beyond = (np.abs(seen[:, :2]) + slopes * seen[:, 2:]) / np.hypot(1, slopes)
        return (beyond.max(axis=1) > model.geom_rbound) & (model.geom_rbound > 0)

    def _layered(self, camera: RenderCamera, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw the moving geoms over a cached backdrop if possible, or else everything. Returns colour and z-buffer."""
        model, kinds = self._model, self._mujoco.mjtCatBit
        if camera not in self._backdrops:
            bodies = [model.cam_bodyid[index], max(model.cam_targetbodyid[index], 0)]
            self._select(kinds.mjCAT_ALL)
            # Two layers cannot be joined by depth where one shows through the other.
            opaque = not any(0 < geom.rgba[3] < 1 for geom in self._scene.geoms[: self._scene.ngeom])
            self._select(kinds.mjCAT_STATIC)
            still = not (self._shadows or model.body_weldid[bodies].any())
            self._backdrops[camera] = self._paint(camera) if opaque and still else None
        if (backdrop := self._backdrops[camera]) is None:
            self._select(kinds.mjCAT_ALL)
            return self._paint(camera)
        self._select(kinds.mjCAT_DYNAMIC)
        colour, depth = self._paint(camera, sky=False)
        np.copyto(colour, backdrop[0], where=(depth >= backdrop[1])[..., None])
        return colour, np.minimum(depth, backdrop[1])

    def _select(self, kinds: Any) -> None:
        mujoco, scene = self._mujoco, self._scene
        mujoco.mjv_updateScene(self._model, self._data, self._option, None, self._view, kinds, scene)
        if self._appearance and kinds != mujoco.mjtCatBit.mjCAT_DYNAMIC:
            for shape, half_sizes_m, centre_m, rgba in self._appearance.clutter:
                geom = scene.geoms[scene.ngeom]
                mujoco.mjv_initGeom(geom, shape, half_sizes_m, centre_m, np.eye(3).ravel(), rgba)
                geom.category = mujoco.mjtCatBit.mjCAT_STATIC  # A decoration, which is the default, casts no shadow.
                scene.ngeom += 1

    def _paint(self, camera: RenderCamera, *, sky: bool = True) -> tuple[np.ndarray, np.ndarray]:
        mujoco, size = self._mujoco, (camera.height, camera.width)
        viewport = mujoco.MjrRect(0, 0, camera.width, camera.height)
        colour, depth = np.empty((*size, 3), np.uint8), np.empty(size, np.float32)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = sky
        self._gl[0].make_current()
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(colour, depth, viewport, self._context)
        return colour, depth


def _free(gl: list[Any], context: Any) -> None:
    # MuJoCo frees its buffers in whichever context is current, which would turn another renderer's frames to noise.
    gl[0].make_current()
    context.free()
    gl.clear()
