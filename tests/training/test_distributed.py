"""Two real processes, started by Accelerate on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import diffusion_policy

TRAIN = Path(__file__).parents[2] / "train.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def launch(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        "--multi_gpu",
        "--num_processes",
        2,
        "--num_machines",
        1,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
    ]
    words = [sys.executable, "-m", "accelerate.commands.launch", *options, TRAIN, *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        list(map(str, words)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def weights(out):
    return diffusion_policy.load(out, device="cpu").network.state_dict()


@pytest.mark.parametrize("frame", ["--body-frame", "--no-body-frame"])
def test_two_processes_make_the_update_that_one_makes(pusht_zarr, tiny_unet_flags, command, tmp_path, frame):
    flags = [
        "--data",
        pusht_zarr,
        *tiny_unet_flags,
        "--steps",
        3,
        "--precision",
        "float32",
        "--noise-draws",
        2,
        "--crop-ratio",
        1,
        frame,
    ]
    output = finish(launch(*flags, "--out", tmp_path / "two"))
    assert "in 2 processes" in output and output.count("Trained for 3") == 1
    assert (
        command("train", *flags, "--out", "one").status
        == command("train", *flags, "--out", "other", "--no-symmetry").status
        == 0
    )

    def distance(name):
        # A mean, because Adam turns the rounding of a gradient that should be zero into a whole step.
        ours, theirs = weights(tmp_path / "two"), weights(tmp_path / name)
        return torch.cat([(ours[key] - theirs[key]).flatten() for key in ours if "tracked" not in key]).abs().mean()

    assert distance("one") < 1e-5 < 5e-4 < distance("other")


def test_a_killed_pair_of_processes_resumes_to_the_same_weights(default_flags, tmp_path):
    flags = [*default_flags, "--steps", 30, "--save-every-s", 0]
    finish(launch(*flags, "--out", tmp_path / "whole"))
    process = launch(*flags, "--out", tmp_path / "cut")
    while not (tmp_path / "cut/checkpoint/config.json").exists():
        assert process.poll() is None
        time.sleep(0.01)
    workers = [pid for file in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in file.read_text().split()]
    for pid in [process.pid, *map(int, workers)]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.communicate()
    assert "Resuming from update" in finish(launch("--out", tmp_path / "cut", "--resume"))
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0)
