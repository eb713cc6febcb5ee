import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import diffusion_policy
from diffusion_policy import UserError
from diffusion_policy.deploy.export import largest_error, sample_history


def assert_alike(source, folder, history, span):
    exported = diffusion_policy.load(folder)
    assert exported.spec == source.spec
    for rows in (1, 5):
        part = {name: values[:rows] for name, values in history.items()}
        expected = source.predict(part, seed=7, full=True)
        assert np.abs(exported.predict(part, seed=7, full=True) - expected).max() < 1e-3 * span
        assert np.abs(exported.predict(part, seed=8, full=True) - expected).max() > 1e-3 * span
        assert exported.predict(part).shape == (rows, 8, source.spec.action_size)


def perturbed(run):
    """With no layer at zero, so that every part of the graph matters."""
    torch.manual_seed(0)
    for parameter in run.policy.network.denoiser.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return run.policy


def test_an_improved_image_policy_equals_torch(exported, history):
    assert_alike(diffusion_policy.load("pusht-image-improved"), exported, history, 512)
    assert str(Path(diffusion_policy.__file__).parent).encode() not in (exported / "policy.onnx").read_bytes()


def test_an_export_says_that_it_has_no_condition(exported, history):
    with pytest.raises(UserError, match="Load the checkpoint"):
        diffusion_policy.load(exported).condition(history)


def test_the_command_exports_a_state_policy(command, history):
    done = command("export", "pusht-state", "--out", "onnx", "--sampling-steps", 1)
    assert done.status == 0 and "diffusion-policy serve onnx" in done.out
    assert_alike(diffusion_policy.load("pusht-state").with_sampler(sampling_steps=1), "onnx", history, 512)
    assert "not empty" in command("export", "pusht-state", "--out", "onnx").err
    assert "needs a checkpoint" in command("export", "onnx", "--out", "again").err
    assert "needs a checkpoint" in command("improve", "onnx").err


def test_a_camera_policy_with_resizing_crops_offsets_and_rotations(train_tiny, write_demos, imagenet_file, tmp_path):
    random = np.random.default_rng(1)
    frames = [cv2.resize(random.integers(0, 256, (80, 80, 3), np.uint8), (320, 240)) for _ in range(10)]
    episode = {
        "wrist.left": np.stack(frames),
        "noise": random.normal(size=(10, 7)),
        "action": random.normal(size=(10, 7)),
    }
    geometry = {"relative_to": "noise[0:3]", "rotations": ["action[3:7]=xyzw", "noise[3:6]=axis-angle"]}
    changes = {"image_size": 96, "sampling_steps": 2, "encoder_weights": imagenet_file, "steps": 1, **geometry}
    policy = perturbed(train_tiny(write_demos([episode]), preset="camera", **changes))
    diffusion_policy.export(policy, tmp_path)
    assert_alike(policy, tmp_path, {name: rows.reshape(5, 2, *rows.shape[1:]) for name, rows in episode.items()}, 2)


@pytest.mark.parametrize(
    "changes",
    [
        {"sampler": "ddim"},
        {"sampler": "ddpm", "denoiser": "transformer", "set": {"denoiser.width": 16, "denoiser.layers": 1}},
    ],
    ids=["ddim-unet", "ddpm-transformer"],
)
def test_gaussian_diffusion(train_tiny, pusht_zarr, tmp_path, history, changes):
    policy = perturbed(train_tiny(pusht_zarr, preset="classic", sampling_steps=2, steps=1, **changes))
    diffusion_policy.export(policy, tmp_path)
    assert_alike(policy, tmp_path, history, 512)


def test_the_check_refuses_a_graph_that_differs(exported):
    other = diffusion_policy.load("pusht-image")
    with pytest.raises(UserError, match="differs from torch"):
        largest_error(other, diffusion_policy.load(exported), sample_history(other))


ONLY_NUMPY_AND_ONNXRUNTIME = """
import sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        allowed = {*sys.stdlib_module_names, "numpy", "onnxruntime", "diffusion_policy", "pusht_data"}
        if name.partition(".")[0] not in allowed:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import numpy as np, diffusion_policy
controller = diffusion_policy.load(sys.argv[1]).controller(0, background=True, blend=2)
print(controller.act({"image": np.zeros((96, 96, 3), np.uint8), "agent_pos": [9, 9]}).shape)
try:
    diffusion_policy.load("pusht-image")
except diffusion_policy.UserError as error:
    print(error)
"""


def test_it_runs_with_numpy_and_onnxruntime_alone(exported):
    output = subprocess.check_output([sys.executable, "-c", ONLY_NUMPY_AND_ONNXRUNTIME, exported], text=True)
    assert output.startswith("(2,)") and "needs torch" in output


def test_an_export_evaluates_like_its_source(exported, tmp_path, short_episodes):
    ours, theirs = (
        diffusion_policy.evaluate(policy, 4, seed=50_000, out=tmp_path / name, videos=0, progress=False)
        for name, policy in [("onnx", exported / "policy.onnx"), ("torch", "pusht-image-improved")]
    )
    assert ours.score == pytest.approx(theirs.score, abs=1e-3) and ours.protocol["backend"] == "onnxruntime"
    assert "after practice" in (tmp_path / "onnx/report.html").read_text()


@pytest.mark.parametrize("file", ["policy.onnx", "policy.json"])
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_export_is_refused(exported, tmp_path, file, damage):
    path = shutil.copytree(exported, tmp_path / "copy") / file
    path.write_bytes(path.read_bytes()[:-20]) if damage == "cut" else path.unlink()
    with pytest.raises(UserError, match="damaged"):
        diffusion_policy.load(path.parent)
