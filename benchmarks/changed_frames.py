"""A policy's action error on real held-out frames that are shifted, turned, and have objects pasted in.

    python benchmarks/changed_frames.py DATA [--policy RUN] [--steps N]

DATA is a recording from a fixed camera, such as `samples/lerobot_v21_g1_head` among the test data. Without --policy,
the default recipe is trained on it first, with a fifth of the episodes held out. Each window draws its own change.
The pasted objects are cut from the recording and have their colours swapped, so they are not those of training.
"""

import argparse
import tempfile

import cv2
import numpy as np

import diffusion_policy
from diffusion_policy.evaluation.offline.replay import Replay

SHIFT, TURN_DEGREES = 0.05, 5.0
OBJECTS, OBJECT_RADII = 4, (0.04, 0.07)
"""Lengths are fractions of the frame's width."""
WINDOWS = 256
CHANGES = {"shifted": {"shift"}, "turned": {"turn"}, "pasted objects": {"paste"}, "all": {"shift", "turn", "paste"}}


def changed(frames: np.ndarray, changes: set[str], seed: int, pool: np.ndarray, quiet: np.ndarray) -> np.ndarray:
    """One window's `frames` (steps, height, width, 3). Objects come from `pool`, and lie on `quiet` (x, y) pixels."""
    random, (height, width), frames = np.random.default_rng(seed), frames.shape[1:3], frames.copy()
    direction, sign = random.uniform(0, 2 * np.pi), random.choice([-1, 1])
    affine = cv2.getRotationMatrix2D((width / 2, height / 2), sign * TURN_DEGREES * ("turn" in changes), 1)
    affine[:, 2] += SHIFT * width * ("shift" in changes) * np.array([np.cos(direction), np.sin(direction)])
    for _ in range(OBJECTS * ("paste" in changes)):
        mask, radii = np.zeros((height, width), np.uint8), (width * random.uniform(*OBJECT_RADII, 2)).astype(int)
        cv2.ellipse(mask, random.choice(quiet).tolist(), radii.tolist(), random.uniform(0, 180), 0, 360, [1], -1)
        cut = np.roll(random.choice(pool), random.integers([height, width]), (0, 1))[..., random.permutation(3)]
        frames[:, mask > 0] = (cut[mask > 0] * random.uniform(0.3, 1.7, 3)).clip(max=255)
    return np.stack([cv2.warpAffine(each, affine, (width, height), borderMode=cv2.BORDER_REFLECT) for each in frames])


def report(policy: diffusion_policy.Policy, data: str) -> None:
    with diffusion_policy.open_data(data) as source:
        replay = Replay(policy, source, None)
        now, history = replay.history(replay.spread(replay.judged, WINDOWS))
    episodes = replay.episode_of[now]

    def errors(frames: dict[str, np.ndarray]) -> np.ndarray:
        """The mean absolute error in each held-out episode."""
        gaps = replay.gaps(policy.predict(history | frames, seed=now), replay.recorded(now)).mean((1, 2))
        return np.array([gaps[episodes == each].mean() for each in np.unique(episodes)])

    def with_changes(frames: np.ndarray, changes: set[str]) -> np.ndarray:
        pool = frames[:: max(1, len(frames) // 32), -1]
        spread = pool.std(0).sum(-1)
        quiet = np.argwhere(spread <= np.median(spread))[:, ::-1]
        return np.stack([changed(window, changes, seed, pool, quiet) for seed, window in enumerate(frames)])

    clean, cameras = errors({}), policy.spec.images
    print(f"{len(now)} windows of {len(clean)} held-out episodes. The clean error is {clean.mean():.4g}.")
    rows = {name: errors({key: with_changes(history[key], each) for key in cameras}) for name, each in CHANGES.items()}
    # A policy that ignores its cameras would pass every row above. This row shows whether it does.
    order = np.random.default_rng(0).permutation(len(now))
    rows["other windows' frames"] = errors({key: history[key][order] for key in cameras})
    for name, found in rows.items():
        ratios = found / clean
        print(f"{name}: {found.mean() / clean.mean():.3f} times ({ratios.min():.2f} to {ratios.max():.2f} by episode)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--policy", help="a run that held some of the episodes out")
    parser.add_argument("--steps", type=int, help="updates to train for, in place of the default minutes")
    options = parser.parse_args()
    if options.policy:
        report(diffusion_policy.load(options.policy), options.data)
        return
    with tempfile.TemporaryDirectory() as folder:
        run = diffusion_policy.train(options.data, steps=options.steps, holdout=0.2, out=folder, progress=False)
        report(run.policy, options.data)


if __name__ == "__main__":
    main()
