"""Registering a fixed camera's frame to the demonstrations' view. The same code runs on NumPy and on torch.

A view is a table of landmarks: points x_i on edges, each with its unit normal n_i and a weight w_i. Some belong to the
background. Others lie on a robot's hand, which the robot's state locates. A *place* is an (x, y) in the pixels of a
frame whose longer side is `SIDE`, counted from its middle.

The motion model is a homography to second order. With (x, y) a place over `HALF`, a moved camera displaces it by

    u_x = t_x + (z + s_1) x + (s_2 - a) y + b x + c_x,    b = (k t + q) . (x, y),
    u_y = t_y + (s_2 + a) x + (z - s_1) y + b y + c_y

pixels, where t is a shift, z a zoom, a a roll, s a shear and q a perspective. The constant k is there because turning a
camera shifts its picture and bends it at once. A hand is nearer than the background, so each hand's landmarks move by a
parallax c of their own; on the background c = 0. One `move` is p = (t, z, a, s, q, c of each hand), whose size is
8 + 2 * hands, and u is linear in it: u(x_i) = B_i p, with the `basis` B_i of shape (2, size).

Only the orientation of edges is compared, never their colour or sign, so another table or other light changes little.

1. Search: correlate a coarse map of the frame's edges with the landmarks', for each shift, roll and zoom.
2. Refine the best guesses, and "not moved". Each landmark looks along its normal for an edge of its own orientation,
   finds it at a distance D_i from x_i with a confidence r_i, and the move minimises (see `_refine`)

       sum_i w_i r_i (n_i . B_i p - D_i)^2 + PRIOR_WEIGHT * sum_j (p_j / spread_j)^2.

3. Keep the guess with the best fit, sum_i w_i r_i, less its prior. It counts only if it is large enough to matter, and
   puts clearly more landmarks on edges than no move does.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A NumPy array, or a tensor in the subclass for torch."""

SIDE = 128
HALF = SIDE / 2
COLUMNS = 5
"""A landmark's x and y, the x and y of its normal, and its weight. Rows with no weight are padding."""
BLUR_PX, CONTRAST_BLUR_PX = 0.8, 1.5
FAINT_SLOPE, DARKEST_LEVEL = 0.05, 30.0
"""An edge has half the weight of a strong one if its gradient per pixel is `FAINT_SLOPE` of the frame's brightness."""
BENDING = 0.25
"""The constant k of the module's motion model: 0.33 if a 60-degree camera only rotates, and 0 if it only translates."""
SPREADS_PX, PARALLAX_PX = (40, 40, 5, 10, 1.6, 1.6, 3, 3), 2.5
"""The prior's standard deviations for a move's shift, zoom, roll, shear and perspective, and for a hand's parallax.

Each is given as the displacement in pixels that it causes at the frame's edge.
"""
PRIOR_WEIGHT = 0.2
CELL_PX, REACH_CELLS = 5.0, 8
ZOOMS, ROLLS_DEGREES = (0.88, 1.0, 1.12), (-12, -6, 0, 6, 12)
GUESSES, GUESSES_APART_PX = 2, 8.0
PROBES = 13
ROUNDS = ((1.0, (3.0, 2.0)), (0.8, (1.8, 1.3)), (0.6, (1.0, 0.8)))
"""Each refinement round's sample spacing along a normal, and its Gauss-Newton steps' window widths, in pixels."""
NO_EDGE = 0.1
"""The total edge response along a landmark's normal at which its confidence is a half."""
OVERSHOOT = 1.4
"""A mean under a Gaussian window falls short of the edge, so each step goes this much further."""
SQUARINGS = 10
CHOICE_PRIOR, STAYING_BONUS = 0.4, 0.04
"""The prior's weight when choosing among candidate moves, and the bonus for "not moved" as a share of a perfect fit."""
LEAST_FIT = 0.2
"""A frame in which a smaller fraction of the landmarks is found shows another scene."""
STILL_PX, STILL_AGREEMENT = 0.6, 0.9
"""A move is ignored if it is under `STILL_PX` pixels, or if "not moved" scores `STILL_AGREEMENT` of its `agreement`."""


class Registered(NamedTuple):
    moves: Array
    """(batch, 8 + 2 * hands): shift (2), zoom, roll, shear (2), perspective (2), and each hand's parallax (2)."""
    fits: Array
    """(batch,): the weighted fraction of the landmarks that were found, from 0 to 1."""
    sizes_px: Array
    """(batch,): the root mean square displacement of the landmarks found, in pixels, without the parallax."""
    moved: Array
    """(batch,): a continuous gate, from 1 for a real move to 0 for an unmoved camera or a different scene."""


def centred_line(count: int, step: float = 1.0) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * step


def centred_grid(height: int, width: int, step: float = 1.0) -> np.ndarray:
    """(height, width, 2): the x and y of each pixel."""
    return np.stack(np.meshgrid(centred_line(width, step), centred_line(height, step)), -1).astype(np.float32)


def _gaussians(centres: np.ndarray, places: np.ndarray, spread: float) -> np.ndarray:
    weights = np.exp(-0.5 * np.square((centres[:, None] - places) / spread))
    return weights * (weights > 1e-6)  # Denormal numbers are slow.


def _blurring(centres: np.ndarray, places: np.ndarray, spread: float) -> np.ndarray:
    return (weights := _gaussians(centres, places, spread)) / weights.sum(1, keepdims=True)


def _flow_terms() -> np.ndarray:
    """(6, 2 * 8): the coefficients of 1, x, y, xx, xy, yy in the x and then y displacement, per move parameter."""
    one, x, y, xx, xy, yy = np.eye(6)
    along_x = [one + BENDING * xx, BENDING * xy, x, -y, x, y, xx, xy]
    along_y = [BENDING * xy, one + BENDING * yy, y, x, -y, x, xy, yy]
    return np.array(along_x + along_y).T


class Registration:
    """Registers frames of `size`. A landmark's entry in `owners` is 0 on the background, and 1 or 2 on that hand."""

    xp: Any = np
    shrink_rows: Array
    shrink_columns: Array
    blur_rows: Array
    blur_columns: Array
    pool_rows: Array
    pool_columns: Array
    cell_rows: Array
    cell_columns: Array
    terms: Array
    parallax_terms: Array
    """(landmarks, 2, move size): the derivative of each landmark's displacement by its own hand's parallax."""
    postures: Array
    turnings: Array
    candidates: Array
    precisions: Array
    probes: Array
    identity: Array

    def __init__(
        self,
        size: Sequence[int],
        owners: Sequence[int],
        reach_cells: int = REACH_CELLS,
        rolls_degrees: Sequence[float] = ROLLS_DEGREES,
    ) -> None:
        self.scale = scale = SIDE / max(size)
        """The factor from the frame's pixels to those of the registration."""
        self.middle = ((size[1] - 1) / 2, (size[0] - 1) / 2)
        self.stride = max(1, max(size) // (2 * SIDE))
        self.shape = tuple(max(4, round(side * scale)) for side in size)
        self.cells = tuple(max(1, round(side / CELL_PX)) for side in self.shape)
        hands, constants = max(owners), dict[str, np.ndarray]()
        for axis, side, own, cells in zip(("rows", "columns"), size, self.shape, self.cells, strict=True):
            pixels, source = centred_line(own), centred_line(side, scale)[:: self.stride]
            matrices = {
                "shrink": _blurring(centred_line(own + 2), source, max(BLUR_PX, 0.6 * scale * self.stride)),
                "blur": _blurring(pixels, pixels, CONTRAST_BLUR_PX),
                "pool": _gaussians(centred_line(cells + 2 * reach_cells, CELL_PX), pixels, CELL_PX / 2),
                "cell": centred_line(cells, CELL_PX)[:, None],
            }
            constants |= {f"{name}_{axis}": each if axis == "rows" else each.T for name, each in matrices.items()}
        zooms, rolls = np.array(list(product(ZOOMS, np.radians(rolls_degrees)))).T
        postures = np.zeros((len(zooms), 8 + 2 * hands))
        postures[:, 2], postures[:, 3] = HALF * (zooms * np.cos(rolls) - 1), HALF * zooms * np.sin(rolls)
        shifts = centred_grid(2 * reach_cells + 1, 2 * reach_cells + 1, CELL_PX).reshape(-1, 2)
        cosines, sines = np.cos(2 * rolls), np.sin(2 * rolls)
        owned = np.array(owners)[:, None] == np.arange(1, hands + 1)
        constants |= {
            "terms": np.pad(_flow_terms().reshape(6, 2, 8), [(0, 0), (0, 0), (0, 2 * hands)]).reshape(6, -1),
            "parallax_terms": np.pad(np.kron(owned[:, None], np.eye(2)), [(0, 0), (0, 0), (8, 0)]),
            "postures": postures,
            "turnings": np.stack([cosines, -sines, sines, cosines], 1).reshape(-1, 2),
            "candidates": (postures[:, None] + np.pad(shifts, [(0, 0), (0, 6 + 2 * hands)])).reshape(-1, 8 + 2 * hands),
            "precisions": PRIOR_WEIGHT / np.square([*SPREADS_PX, *[PARALLAX_PX] * 2 * hands]),
            "probes": centred_line(PROBES),
            "identity": np.eye(9 + 2 * hands),
        }
        for name, values in constants.items():
            self.keep(name, np.ascontiguousarray(values, np.float32))

    def keep(self, name: str, values: np.ndarray) -> None:
        setattr(self, name, values)

    def planes(self, frames: Array) -> Array:
        """Convert uint8 (batch, height, width, 3) to float32 (batch, 3, height, width)."""
        return frames.transpose(0, 3, 1, 2).astype(np.float32, order="C")

    def sample(self, fields: Array, places: Array) -> Array:
        """Bilinear values (batch, channels, n, m) at `places` (batch, n, m, 2). Beyond the frame they are 0."""
        padded, sides = np.pad(fields, [(0, 0), (0, 0), (1, 2), (1, 2)]), fields.shape[:1:-1]
        x, y = (np.clip(places[..., axis] + (side + 1) / 2, 0, side + 1) for axis, side in enumerate(sides))
        (right, x), (down, y), width = np.modf(x), np.modf(y), padded.shape[3]
        rows = np.arange(len(fields))[:, None, None] * padded[0, 0].size
        corners, flat = rows + (y * width + x).astype(np.intp), padded.swapaxes(0, 1).reshape(fields.shape[1], -1)
        a, b, c, d = (flat.take(corners + offset, 1) for offset in (0, 1, width, width + 1))
        return ((a + right * (b - a)) * (1 - down) + (c + right * (d - c)) * down).swapaxes(0, 1)

    def windows(self, fields: Array) -> Array:
        """Sliding windows (batch, 2, tops, lefts, *self.cells) of coarse edge maps, one for each candidate shift."""
        return np.lib.stride_tricks.sliding_window_view(fields, self.cells, (2, 3))

    def field(self, frames: Array) -> Array:
        """The edge-orientation maps (batch, 2, *self.shape) of uint8 `frames` (batch, height, width, 3).

        With g the gradient of each colour, it is sum(g_x^2 - g_y^2, 2 g_x g_y) over the contrast nearby: a vector at
        twice the angle of the edge's normal, whose length is about 1 on any clear edge.
        """
        small = self.shrink_rows @ self.planes(frames[:, :: self.stride, :: self.stride]) @ self.shrink_columns
        across, down = small[:, :, 1:-1, 2:] - small[:, :, 1:-1, :-2], small[:, :, 2:, 1:-1] - small[:, :, :-2, 1:-1]
        xx, yy, xy = (across * across).sum(1), (down * down).sum(1), (across * down).sum(1)
        faint = small.mean((1, 2, 3)).clip(DARKEST_LEVEL, None) * (FAINT_SLOPE / max(self.scale, 1))
        # Each of three colours differs by twice the slope between a pixel's neighbours.
        contrast = (xx + yy + self.blur_rows @ (xx + yy) @ self.blur_columns) / 2 + 12 * faint[:, None, None] ** 2
        return self.xp.stack([xx - yy, 2 * xy], 1) / contrast[:, None]

    def monomials(self, places: Array) -> Array:
        x, y = places[..., 0] / HALF, places[..., 1] / HALF
        return self.xp.stack([self.xp.ones_like(x), x, y, x * x, x * y, y * y], -1)

    def flow(self, places: Array, moves: Array) -> Array:
        """The displacement (batch, points, 2) that `moves` cause at `places` ([batch,] points, 2), without parallax."""
        factors = moves @ self.terms.reshape(12, -1).T
        return self.monomials(places) @ factors.reshape(-1, 6, 2)

    def register(self, fields: Array, landmarks: Array) -> Registered:
        """Find each frame's move, from `fields` (batch, 2, *self.shape) and `landmarks` (batch, count, COLUMNS)."""
        xp, count, size = self.xp, landmarks.shape[1], self.precisions.shape[0]
        places, weights = landmarks[..., :2], landmarks[..., 4]
        orientations = self._orientations(landmarks)
        # (batch, count, 2, size): how each landmark's place depends on the move.
        basis = (self.monomials(places) @ self.terms).reshape(-1, count, 2, size) + self.parallax_terms
        guesses = self._search(fields, places, orientations * weights[:, None], basis)
        moves = xp.concatenate([xp.zeros_like(guesses[0]), *guesses], 1)
        moves, found = self._refine(fields, landmarks, orientations, basis, moves)
        total = weights.sum(1)[:, None].clip(1e-6, None)
        bonus = STAYING_BONUS * total * self.identity[0, : moves.shape[1]]
        best = (found.sum(2) - CHOICE_PRIOR * (moves * moves) @ self.precisions + bonus).argmax(1)
        chosen = self.identity[best][:, None, : moves.shape[1]]
        move, found = (chosen @ moves)[:, 0], (chosen @ found)[:, 0]
        fits, squares = found.sum(1) / total[:, 0], (self.flow(places, move) ** 2).sum(2)
        sizes_px = xp.sqrt((squares * found).sum(1) / (found.sum(1) + 1e-6))
        agreements = self.agreement(fields, landmarks, self._placed(places, basis, xp.stack([0 * move, move], 1)))
        gains = STILL_AGREEMENT - agreements[:, 0] / (agreements[:, 1] + 1e-6)
        moved = (2 * (sizes_px - STILL_PX)).clip(0, 1) * (10 * gains).clip(0, 1) * (20 * (fits - LEAST_FIT)).clip(0, 1)
        return Registered(move, fits, sizes_px, moved)

    def agreement(self, fields: Array, landmarks: Array, places: Array) -> Array:
        """Score n placements `places` (batch, n, count, 2) by the weight of landmarks on matching edges, (batch, n)."""
        alike = (self.sample(fields, places) * self._orientations(landmarks)[:, :, None]).sum(1)
        return (alike.clip(0, None) * landmarks[:, None, :, 4]).sum(2)

    def _orientations(self, landmarks: Array) -> Array:
        """(batch, 2, count): each landmark's normal at twice its angle, which is how `field` encodes orientation."""
        x, y = landmarks[..., 2], landmarks[..., 3]
        return self.xp.stack([x * x - y * y, 2 * x * y], 1)

    def _placed(self, places: Array, basis: Array, moves: Array) -> Array:
        """(batch, guesses, count, 2): the landmarks' places after `moves` (..., guesses, size)."""
        count, size = basis.shape[1], basis.shape[3]
        flows = moves @ basis.reshape(-1, 2 * count, size).swapaxes(1, 2)
        return places[:, None] + flows.reshape(-1, moves.shape[-2], count, 2)

    def _search(self, fields: Array, places: Array, votes: Array, basis: Array) -> list[Array]:
        """The best moves on a coarse grid, each (batch, 1, size). `votes` are the weighted orientations."""
        xp, postures, cells = self.xp, self.postures.shape[0], 2 * math.prod(self.cells)
        posed = self._placed(places, basis, self.postures)
        down, across = (
            xp.exp((-0.5 * (gaps / (0.6 * CELL_PX)) ** 2).clip(-20, None))
            for gaps in (posed[:, :, None, :, 1] - self.cell_rows, posed[..., :1] - self.cell_columns)
        )
        turned = (self.turnings @ votes).reshape(-1, postures, 2, 1, places.shape[1])
        templates = (turned * down[:, :, None]).reshape(-1, postures, 2 * self.cells[0], places.shape[1]) @ across
        windows = self.windows(self.pool_rows @ fields @ self.pool_columns)
        windows = xp.moveaxis(windows, 1, 3).reshape(-1, self.candidates.shape[0] // postures, cells)
        scores = (templates.reshape(-1, postures, cells) @ windows.swapaxes(1, 2)).reshape(-1, self.candidates.shape[0])
        guesses = [self.candidates[scores.argmax(1)][:, None]]
        for _ in range(GUESSES - 1):
            scores = scores * (((self.candidates[:, :4] - guesses[-1][..., :4]) ** 2).sum(2) > GUESSES_APART_PX**2)
            guesses.append(self.candidates[scores.argmax(1)][:, None])
        return guesses

    def _refine(
        self, fields: Array, landmarks: Array, orientations: Array, basis: Array, moves: Array
    ) -> tuple[Array, Array]:
        """Refine `moves` (batch, guesses, size) by Gauss-Newton steps.

        Also returns each landmark's weight w_i times its confidence r_i, (batch, guesses, count).

        A landmark probes along its normal. Under a Gaussian window around its current place, the responses have a mass
        m_i and a mean offset e_i, in tolerances. Its confidence is r_i = m_i / ((m_i + NO_EDGE) (1 + 2 e_i^2)), and its
        residual d_i = OVERSHOOT * tolerance * e_i. With the Jacobian J (count, size) whose rows are n_i^T B_i, W =
        diag(w r) and the prior's precisions L, a step solves

            A dp = g,    A = (J^T W J + L) / bound,    g = (J^T W d - L p) / bound.

        The bound keeps A's eigenvalues under 1, so dp is the last column of [[I - A, g], [0, 1]] to a high power.
        Unlike a solver, that exports to ONNX, and it leaves alone what the edges do not determine.
        """
        xp, (guesses, size), count = self.xp, moves.shape[1:], landmarks.shape[1]
        places, normals, weights = landmarks[..., :2], landmarks[..., 2:4], landmarks[:, None, :, 4]
        jacobian = (basis * normals[..., None]).sum(2)
        transposed = jacobian.swapaxes(1, 2)
        bound = (weights @ (jacobian * jacobian)).sum(2)[..., None] + self.precisions.sum()
        damping = self.identity[:size, :size] - self.identity[:size, :size] * self.precisions / bound[..., None]
        last_row = xp.zeros_like(moves[..., None, :1]) + self.identity[size]
        for step_px, tolerances_px in ROUNDS:
            probes, start = step_px * self.probes, moves
            lines = self._placed(places, basis, moves)[..., None, :] + probes[:, None] * normals[:, None, :, None]
            seen = self.sample(fields, lines.reshape(-1, guesses * count, PROBES, 2))
            alike = (seen.reshape(-1, 2, guesses, count, PROBES) * orientations[:, :, None, :, None]).sum(1)
            responses = step_px * alike.clip(0, None) ** 2
            for tolerance_px in tolerances_px:
                gaps = (probes - ((moves - start) @ transposed)[..., None]) / tolerance_px
                near = responses * xp.exp((-0.5 * gaps * gaps).clip(-20, None))
                mass = near.sum(3)
                miss = (near * gaps).sum(3) / (mass + 1e-6)
                found = weights * mass / ((mass + NO_EDGE) * (1 + 2 * miss * miss))
                scaled_weights = found / bound
                gradient = (
                    OVERSHOOT * tolerance_px * scaled_weights * miss
                ) @ jacobian - moves * self.precisions / bound
                matrix = damping - (transposed[:, None] * scaled_weights[:, :, None]) @ jacobian[:, None]
                power = xp.concatenate([xp.concatenate([matrix, gradient[..., None]], 3), last_row], 2)
                for _ in range(SQUARINGS):
                    power = power @ power
                moves = moves + power[:, :, :size, size]
        return moves, found


@lru_cache(8)
def registration_for(
    size: tuple[int, ...], reach_cells: int = REACH_CELLS, rolls_degrees: Sequence[float] = ROLLS_DEGREES
) -> Registration:
    """A cached NumPy registration that uses only landmarks of the background."""
    return Registration(size, (0,), reach_cells, rolls_degrees)
