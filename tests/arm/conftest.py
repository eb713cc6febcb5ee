import cv2
import numpy as np
import pytest

SIDE = 96


def patch(seed, size):
    """A texture with corners to follow."""
    cells = np.random.default_rng(seed).integers(130, 256, (size // 3, size // 3, 3), dtype=np.uint8)
    return cells.repeat(3, 0).repeat(3, 1)


def paste(frame, texture, centre):
    move = np.float32([[1, 0, centre[0] - (len(texture) - 1) / 2], [0, 1, centre[1] - (len(texture) - 1) / 2]])
    cover = cv2.warpAffine(np.ones(texture.shape, np.float32), move, (SIDE, SIDE))
    frame[:] = (1 - cover) * frame + cv2.warpAffine(texture.astype(np.float32), move, (SIDE, SIDE))


def wander(generator, steps, size):
    """Smooth, within about [-1, 1]."""
    rates, phases = generator.uniform(0.06, 0.16, size), generator.uniform(0, 7, size)
    return np.sin(np.arange(steps)[:, None] * rates + phases)


@pytest.fixture(scope="session")
def room():
    return cv2.resize(np.random.default_rng(0).integers(20, 70, (12, 12, 3), dtype=np.uint8), (SIDE, SIDE))


@pytest.fixture(scope="session")
def film_arms(room):
    """Planar arms of two links, known only by their angles. The elbows move too. `hands` holds the true pixels."""

    def film_arms(arms, episodes=6, steps=60, seed=0, room=room, shift=(0, 0)):
        generator, filmed = np.random.default_rng(seed), []
        for _ in range(episodes):
            angles = 0.5 * wander(generator, steps + 1, 2 * arms).reshape(-1, arms, 2) + [-0.5, 1.1]
            links = 20 * np.stack([np.cos(angles.cumsum(-1)), np.sin(angles.cumsum(-1))], -1)
            links[:, 1:, :, 0] *= -1
            places = np.array([[0, 48], [SIDE, 48]])[:arms, None] + links.cumsum(2) + shift
            frames = np.repeat(room[None], steps, 0)
            for frame, (elbows, hands) in zip(frames, places.transpose(0, 2, 1, 3), strict=False):
                for arm in range(arms):
                    paste(frame, patch(arm, 6), elbows[arm])
                    paste(frame, patch(2 + arm, 12), hands[arm])
            joints = angles.reshape(steps + 1, -1).astype(np.float32)
            hands = places[:-1, :, 1].reshape(steps, -1).astype(np.float32)
            filmed.append({"camera": frames, "q": joints[:-1], "action": joints[1:], "hands": hands})
        return filmed

    return film_arms


@pytest.fixture(scope="session")
def slider_zarr(write_demos, room):
    """A hand whose state is its pixel in tenths, moved by velocities, with a switch."""
    generator, episodes = np.random.default_rng(0), []
    for _ in range(4):
        path = 44 + 22 * wander(generator, 61, 2)
        frames = np.repeat(room[None], 60, 0)
        for frame, centre in zip(frames, path, strict=False):
            paste(frame, patch(2, 12), centre)
        actions = np.column_stack([np.diff(path, axis=0) / 5, np.arange(60) > 30])
        episodes.append({"camera": frames, "q": np.float32(10 * path[:-1]), "action": np.float32(actions)})
    return write_demos(episodes)
