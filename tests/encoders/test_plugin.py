import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import diffusion_policy
from diffusion_policy import kinds
from diffusion_policy.encoders.camera import CameraConfig

EXAMPLE = Path(__file__).parents[2] / "examples/patch_encoder"


def test_an_installed_packages_encoder_trains_reloads_and_exports(train_tiny, pusht_zarr, history, tmp_path):
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", EXAMPLE]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path / "site")
        run = train_tiny(pusht_zarr, preset="fast", encoder="patches", set={"encoder.patch": 8}, sampling_steps=1)
        policy, expected = diffusion_policy.load(run.out, device="cpu"), run.policy.predict(history, seed=0)
        assert policy.network.encoders[0].backbone[0].kernel_size == (8, 8)
        np.testing.assert_array_equal(policy.predict(history, seed=0), expected)
        diffusion_policy.export(run.out, tmp_path / "onnx")
    np.testing.assert_allclose(diffusion_policy.load(tmp_path / "onnx").predict(history, seed=0), expected, atol=0.1)
    with pytest.raises(diffusion_policy.UserError, match=r"no 'patches' among the encoders.*install the package"):
        diffusion_policy.load(run.out)


def test_frozen_and_unused_weights_stay_as_they_are_and_the_run_resumes(train_tiny, pusht_zarr, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Frozen(CameraConfig):
        kind: str = "frozen"

        def backbone(self):
            first, second = nn.Conv2d(3, 4, 48, 48).requires_grad_(False), nn.Linear(16, 4)
            second.unused = nn.Parameter(torch.ones(4, 16))
            nn.init.constant_(first.weight, 1e-3)
            return nn.Sequential(first, nn.Flatten(), second), 4

    lookup = kinds.lookup
    monkeypatch.setattr(kinds, "lookup", lambda table, name: Frozen if name == "frozen" else lookup(table, name))
    run = train_tiny(pusht_zarr, preset="fast", encoder="frozen", crop_ratio=1)
    first, _, second = run.policy.network.encoders[0].backbone
    assert (first.weight == 1e-3).all() and (second.unused == 1).all()
    assert diffusion_policy.train(out=run.out, resume=True, progress=False).steps == 3
