"""Files that users stored with commit 549ed9c still open. These permanent tests use only the documented interface.

`tests/fixtures/v2/make.py` made the files. `test_stored_files.py` covers a run of self-imitation and an alarm.
"""

import json
import runpy
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import diffusion_policy

V1, V2 = (Path(__file__).parents[1] / "fixtures" / name for name in ("v1", "v2"))
EXPECTED = dict(np.load(V2 / "expected.npz"))
INPUTS = {name: values[:, -2:] for name, values in np.load(V1 / "inputs.npz").items()} | dict(
    np.load(V2 / "inputs.npz")
)
POLICIES = [key.removesuffix(":chunks") for key in EXPECTED if key.endswith(":chunks")]
RUNS = dict.fromkeys(["few", "dozens", "hundreds", "tasks", "vectors"], "reaching") | {"depth-and-points": "ranging"}
QUIET = {"device": "cpu", "threads": 1, "progress": False}

tensor_files = SimpleNamespace(**runpy.run_path(str(V1 / "unpack.py")))
pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(V2 / "stored.tar.xz", folder := tmp_path_factory.mktemp("stored"))
    return folder


@pytest.fixture
def unpack(stored, tmp_path):
    yield lambda name: tensor_files.unpack(stored / name, tmp_path / "unpacked")
    shutil.rmtree(tmp_path / "unpacked", ignore_errors=True)  # A ResNet takes 45 MB, and pytest keeps its folders.


@pytest.fixture(scope="module")
def dataset(write_demos):
    episodes = runpy.run_path(str(V2 / "demonstrations.py"))["episodes"]
    return cache(lambda name: write_demos(episodes(name), fps=10))


def load(policy):
    if (Path(policy) / "policy.onnx").exists():
        pytest.importorskip("onnxruntime")
    return diffusion_policy.load(policy, device="cpu")


def history_for(policy):
    return {name: INPUTS[name] for name in policy.spec.observations}


def predict(policy, **options):
    return policy.predict(history_for(policy), seed=0, full=True, **options)


def assert_same(found, expected, share=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.ptp(expected))


def assert_holds_the_weights(run, expected):
    """Whatever its tensors are now called, each of the release's must be among them."""
    found = tensor_files.quantiles(load_file(run / "checkpoint/resume.safetensors").values())
    distances = np.abs(expected[:, None] - found).max(-1).min(-1)
    assert distances.max() < 1e-5, f"{(distances >= 1e-5).sum()} of {len(expected)} tensors have moved another way"


@pytest.mark.parametrize("name", POLICIES)
def test_a_stored_policy_gives_the_chunks_that_it_gave(name, unpack, monkeypatch):
    # The release did not bound the correction of a continued chunk, and these weights take it as far as 200,000.
    monkeypatch.setattr("diffusion_policy.models.continuation.MOST_CARRIED", 1e30)
    policy, chunks = load(unpack(name)), EXPECTED[f"{name}:chunks"]
    assert_same(predict(policy), chunks)
    if f"{name}:continued chunks" in EXPECTED:
        assert_same(predict(policy, committed=chunks[::-1, :2]), EXPECTED[f"{name}:continued chunks"])
    if f"{name}:choices" in EXPECTED:  # A chooser shows only in which proposal it takes, so it gets many to take.
        choices = EXPECTED[f"{name}:choices"]
        many = {key: values.repeat(len(choices) // len(chunks), 0) for key, values in history_for(policy).items()}
        assert_same(policy.predict(many, seed=0)[:, 0], choices)


@pytest.mark.parametrize("name", ["runs/hundreds", "exports/tasks"])
def test_one_row_alone_gives_the_same_chunk_and_the_files_are_left_as_they_were(name, unpack, stored, files_in):
    policy, chunks = load(folder := unpack(name)), EXPECTED[f"{name}:chunks"]
    row = {key: values[:1] for key, values in history_for(policy).items()}
    assert_same(policy.predict(row, seed=0), chunks[:1, : policy.spec.action_horizon])
    assert files_in(folder) == files_in(stored / name)


def resume(run, data):
    finished = diffusion_policy.train(data, out=run, resume=True, **QUIET)
    assert finished.steps == 6 and {3, 6} <= {line["step"] for line in finished.metrics}
    return finished


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_where_the_release_ended_it(name, unpack, dataset):
    """This also needs the same batches, noise, jitter and loss. If it fails and the next passes, look at those."""
    run, chunks = resume(unpack(f"runs/{name}"), dataset(RUNS[name])), EXPECTED[f"runs/{name}:resumed chunks"]
    assert np.abs(chunks - EXPECTED[f"runs/{name}:chunks"]).max() > 0.01 * np.ptp(chunks)
    assert_same(predict(load(run.out)), chunks, 1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_each_weight_of_an_interrupted_run_gets_its_own_optimiser_state(name, unpack, dataset):
    tensor_files.outweigh_gradients(run := unpack(f"runs/{name}"))
    resume(run, dataset(RUNS[name]))
    assert_holds_the_weights(run, EXPECTED[f"runs/{name}:weights"])


@pytest.mark.parametrize("algo", ["apex", "iql"])
def test_each_weight_of_interrupted_practice_gets_its_own_optimiser_state(algo, unpack):
    tensor_files.outweigh_gradients(run := unpack(f"practice/{algo}"))
    assert diffusion_policy.practise(out=run, resume=True, **QUIET).steps == 6
    assert_holds_the_weights(run, EXPECTED[f"practice/{algo}:weights"])


@pytest.mark.parametrize("name", ["few", "vectors"])
def test_fine_tuning_starts_from_the_stored_weights(name, unpack, dataset, tmp_path):
    start, brief = unpack(f"runs/{name}"), {"steps": 1, "batch_size": 4, "learning_rate": 1e-12, "episodes": "0-9"}
    run = diffusion_policy.train(dataset("reaching"), init=str(start), out=tmp_path / "tuned", **brief, **QUIET)
    weights = load_file(start / "checkpoint/model.safetensors")
    matrices = [value for key, value in weights.items() if key.endswith(".weight") and value.ndim > 1]
    assert_holds_the_weights(run.out, tensor_files.quantiles(matrices))


def test_a_result_on_data_is_compared_with_a_new_one_on_the_same_unseen_episodes(unpack, dataset, command, tmp_path):
    old = unpack("on-data")
    new = diffusion_policy.evaluate_on_data(unpack("runs/dozens"), dataset("reaching"), out="new", windows=16)
    assert new.held_out
    assert new.action_error == pytest.approx(json.loads((old / "eval.json").read_text())["action_error"], rel=0.05)
    done = command("compare", old, tmp_path / "new")
    assert done.status == 0, done.err


def test_a_finished_bench_is_not_run_again_and_keeps_its_figures(unpack, command, tmp_path):
    pytest.importorskip("metaworld")
    folder = unpack("bench")
    for evaluation in folder.glob("handle-press/eval*"):
        (evaluation / "report.html").touch()  # The pages and the checkpoint were too large to store.
    before = json.loads((folder / "bench.json").read_text())
    (tmp_path / "tiny.toml").write_text("steps = 60\n")
    words = "bench metaworld --tasks handle-press --minutes 1 --threads 1 --episodes 2 --nudged --config tiny.toml"
    done = command(*words.split(), "--out", folder)
    assert done.status == 0, done.err
    after = json.loads((folder / "bench.json").read_text())
    assert before["plan"].items() <= after["plan"].items() and not (folder / "handle-press/checkpoint").exists()
    for figure in ("ours", "nudged"):  # The interval is computed anew, so its last digit may differ.
        stored = before["tasks"]["handle-press"][figure]
        stored["success_interval"] = pytest.approx(stored["success_interval"], rel=1e-12)
    for figure in ("ours", "nudged", "updates", "cpu"):
        assert after["tasks"]["handle-press"][figure] == before["tasks"]["handle-press"][figure]
