"""A second task from start to finish: MuJoCo's two-joint Reacher, learnt from a scripted demonstrator.

    pip install ".[mujoco]"
    python examples/reacher.py --minutes 10

It records demonstrations with `EpisodeWriter`, trains on them, and scores the policy and the demonstrator on the same
starts. Afterwards, from the checkout: diffusion-policy eval runs/reacher/run --env examples.reacher:ReacherHold-v0
"""

import argparse
import logging
from pathlib import Path
from typing import Any, SupportsFloat

import cv2
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import diffusion_policy

ENV_ID = "ReacherHold-v0"
UPPER_ARM, FOREARM, ELBOW_LIMIT = 0.1, 0.11, 3.0
SLIP = 0.04
STEPS, TOLERANCE = 50, 0.01
"""Success is being within a centimetre of the target at the last step."""


class ReacherHold(gymnasium.Env):
    """Reacher-v5 with named observations, a notion of success, and a picture that needs no OpenGL."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self._inner = render_mode, gymnasium.make("Reacher-v5")
        self.action_space = self._inner.action_space
        sizes = {"joints": 2, "speeds": 2, "target": 2, "miss": 2}
        self.observation_space = Dict({name: Box(-np.inf, np.inf, (size,), np.float64) for name, size in sizes.items()})

    def _observe(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        joints = np.arctan2(flat[2:4], flat[:2])
        self._seen = {"joints": joints, "speeds": flat[6:8], "target": flat[4:6], "miss": flat[8:10]}
        return self._seen

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observe(self._inner.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        flat, _, _, last, _ = self._inner.step(action)
        distance = float(np.linalg.norm(flat[8:10]))
        reward = min(1.0, TOLERANCE / max(distance, 1e-9))
        return self._observe(flat), reward, False, last, {"is_success": last and distance < TOLERANCE}

    def render(self) -> Any:
        angles = self._seen["joints"].cumsum()
        links = np.array([[UPPER_ARM], [FOREARM]]) * np.stack([np.cos(angles), np.sin(angles)], 1)
        points = np.vstack([[0, 0], links.cumsum(0), self._seen["target"]])
        pixels, picture = (256 + points * [1000, -1000]).astype(np.int32), np.full((512, 512, 3), 255, np.uint8)
        cv2.circle(picture, pixels[-1].tolist(), round(1000 * TOLERANCE), (220, 60, 60), cv2.FILLED, cv2.LINE_AA)
        cv2.polylines(picture, [pixels[:-1]], False, (65, 105, 225), 7, cv2.LINE_AA)
        return picture

    def close(self) -> None:
        self._inner.close()


gymnasium.register(ENV_ID, lambda **options: ReacherHold(**options), max_episode_steps=STEPS)


def demonstrator(observation: dict[str, np.ndarray]) -> np.ndarray:
    """Inverse kinematics with the elbow bent one way, and a PD controller towards those angles."""
    x, y = observation["target"]
    cosine = (x * x + y * y - UPPER_ARM**2 - FOREARM**2) / (2 * UPPER_ARM * FOREARM)
    elbow = min(np.arccos(np.clip(cosine, -1, 1)), ELBOW_LIMIT)
    shoulder = np.arctan2(y, x) - np.arctan2(FOREARM * np.sin(elbow), UPPER_ARM + FOREARM * np.cos(elbow))
    error = np.array([shoulder, elbow]) - observation["joints"]
    error[0] = (error[0] + np.pi) % (2 * np.pi) - np.pi
    return np.clip(0.6 * error - 0.095 * observation["speeds"], -1, 1)


def demonstrate(seeds: range, writer: diffusion_policy.EpisodeWriter | None = None) -> float:
    """Play the seeds, recording them if there is a writer. Returns the share of successes."""
    env, slips, successes = gymnasium.make(ENV_ID), np.random.default_rng(0), 0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            action = demonstrator(observation)
            if writer:
                writer.add({**observation, "action": action})
                # Small slips let the demonstrations show how to recover from the policy's own.
                action = np.clip(action + slips.normal(0, SLIP, 2), -1, 1)
            observation, _, _, _, info = env.step(action)
        successes += info["is_success"]
        if writer:
            writer.end_episode()
    return successes / len(seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/reacher"), help="a new folder")
    parser.add_argument("--demonstrations", type=int, default=800)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--episodes", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists, and nothing is overwritten. Choose another --out.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diffusion_policy").setLevel(logging.INFO)

    data = arguments.out / "demos.zarr"
    with diffusion_policy.EpisodeWriter(data, fps=50, source="scripted") as writer:
        demonstrate(range(arguments.demonstrations), writer)
    # Torques go stale sooner than position targets do, so the policy plans again after 2 steps. The speeds are
    # observed, so one step tells all, and a second would only tempt it to copy its last action.
    horizons: dict[str, Any] = {"obs_horizon": 1, "pred_horizon": 8, "action_horizon": 2}
    run = diffusion_policy.train(data, out=arguments.out / "run", env=ENV_ID, minutes=arguments.minutes, **horizons)
    result = diffusion_policy.evaluate(run.policy, arguments.episodes, out=arguments.out / "eval")
    first = result.episodes[0].seed
    print(f"Policy: {result}")
    print(f"Demonstrator: success {demonstrate(range(first, first + arguments.episodes)):.1%} on the same starts")
    print(f"Report: {arguments.out / 'eval' / 'report.html'}")


if __name__ == "__main__":
    main()
