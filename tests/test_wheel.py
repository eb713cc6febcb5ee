import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]

SCRIPT = """
import sys
from importlib.metadata import distribution
from pathlib import Path

checkout, site, *flags = sys.argv[1:]
sources = {Path(checkout, name).resolve() for name in (".", "envs", "data")}
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in sources]

import diffusion_policy, pusht_data, pusht_sim

for package in (diffusion_policy, pusht_data, pusht_sim):
    assert Path(package.__file__).is_relative_to(site), package.__file__
main = distribution("diffusion-policy").entry_points["diffusion-policy"].load()
assert main(["train", "--preset", "state", "--steps", "2", "--out", "run", *flags]) == 0
assert main(["eval", "pusht-image", "--episodes", "2", "--seed", "50000", "--videos", "1", "--out", "scores"]) == 0
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, CHECKOUT]
    done = subprocess.run(build, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_three_typed_packages_and_nothing_else(site):
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"diffusion_policy", "pusht_data", "pusht_sim"}
    assert all((site / name / "py.typed").is_file() for name in packages)


def test_the_wheel_trains_and_evaluates_without_the_checkout_or_system_programs(site, tmp_path, tiny_unet_flags):
    done = subprocess.run(
        [sys.executable, "-B", "-c", SCRIPT, CHECKOUT, site, *tiny_unet_flags],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site), "PATH": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run/checkpoint/model.safetensors").is_file()
    assert json.loads((tmp_path / "scores/eval.json").read_text())["score"] > 0.45
    assert list(tmp_path.glob("scores/videos/*.mp4")) and (tmp_path / "scores/report.html").is_file()
