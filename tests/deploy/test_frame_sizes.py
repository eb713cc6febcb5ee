"""A deployed policy whose camera runs at another size than it was recorded at."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import diffusion_policy

CLIENT = """
import sys
import numpy as np
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy

client, step = WebsocketClientPolicy("127.0.0.1", int(sys.argv[1])), dict(np.load(sys.argv[2]))
frames = [step["front"], resize_with_pad(step["front"], 224, 224)]
np.save(sys.argv[3], [client.infer(step | {"front": each, "_seed": 0})["actions"] for each in frames])
try:
    client.infer(step | {"front": resize_with_pad(step["front"][:270], 224, 224)})
except RuntimeError as error:
    print(error)
"""


def scene(height, width, x=0.5):
    """A bright blob at `x`, drawn at any size."""
    rows, columns = np.meshgrid(*((np.arange(side) + 0.5) / side for side in (height, width)), indexing="ij")
    return np.rint(30 + 200 * np.exp(-20 * ((columns - x) ** 2 + (rows - 0.2) ** 2))[..., None] * [1, 0.5, 0]).astype(
        "u1"
    )


def test_openpis_client_may_send_large_or_padded_frames(train_tiny, write_demos, blank_plots, tmp_path):
    if not (python := Path(__file__).parents[2] / ".venv-openpi/bin/python").exists():
        pytest.skip("needs openpi-client in an environment of its own: make .venv-openpi/.ready")
    places = np.random.default_rng(0).random((3, 20, 1), np.float32)
    episodes = [{"front": np.stack([scene(30, 40, x) for x in each]), "action": each} for each in places]
    policy = train_tiny(write_demos(episodes), preset="fast", obs_horizon=1, steps=30).policy
    np.savez(tmp_path / "step.npz", front=scene(480, 640))
    with diffusion_policy.PolicyServer(policy, port=0) as server:
        words = [server.url.rpartition(":")[2], tmp_path / "step.npz", tmp_path / "actions.npy"]
        refusal = subprocess.check_output([python, "-c", CLIENT, *words], timeout=60, text=True)
    expected, other = (policy.predict({"front": scene(30, 40, x)[None, None]}, seed=0)[0] for x in (0.5, 0.6))
    for actions in np.load(tmp_path / "actions.npy"):
        assert_allclose(actions, expected, atol=np.abs(other - expected).max() / 4)
    assert "(224, 224, 3)" in refusal and "(30, 40, 3)" in refusal


def test_an_export_and_its_controller_take_frames_at_twice_the_size(exported, history):
    policy = diffusion_policy.load(exported)
    doubled = history | {"image": history["image"].repeat(2, 2).repeat(2, 3)}
    assert np.median(np.abs(policy.predict(doubled, seed=0) - policy.predict(history, seed=0))) < 2  # In 512 px.
    one, two = (
        policy.controller(0).act({name: rows[0, 0] for name, rows in each.items()}) for each in (history, doubled)
    )
    assert_allclose(one, two, atol=5)
