"""Files that users stored with version 0.1.0 still open. These permanent tests use only the documented interface.

`tests/fixtures/v1/make.py` made the files. `test_stored_files.py` covers a recording and an `eval.json` of the same
format, and `tests/replay/test_saving.py` covers the replay files.
"""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import diffusion_policy

V1 = Path(__file__).parents[1] / "fixtures/v1"
SPECS = json.loads((V1 / "specs.json").read_text())
INPUTS, EXPECTED = (dict(np.load(V1 / name)) for name in ("inputs.npz", "expected.npz"))
stored = SimpleNamespace(**runpy.run_path(str(V1 / "unpack.py")))

RUNS = {"locator": "pusht", "prioritized": "pusht", "cameras-muon": "arm", "cameras-adamw": "arm"}
pytestmark = pytest.mark.usefixtures("blank_plots")

QUIET = {"device": "cpu", "threads": 1, "progress": False}


@pytest.fixture
def unpack(tmp_path):
    yield lambda name: stored.unpack(name, tmp_path)
    shutil.rmtree(tmp_path)  # A ResNet takes 45 MB, and pytest keeps its folders.


def load(policy):
    return diffusion_policy.load(policy, device="cpu")


def history_for(policy):
    return {name: INPUTS[name][:, -policy.spec.obs_horizon :] for name in policy.spec.observations}


def predict(policy, **options):
    return policy.predict(history_for(policy), seed=0, full=True, **options)


def assert_same(found, expected, share=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.ptp(expected))


def assert_holds_the_weights(run, expected):
    """Whatever its tensors are now called, each of the release's must be among them."""
    found = stored.quantiles(load_file(run / "checkpoint/resume.safetensors").values())
    distances = np.abs(expected[:, None] - found).max(-1).min(-1)
    assert distances.max() < 1e-5, f"{(distances >= 1e-5).sum()} of {len(expected)} tensors have moved another way"


@pytest.mark.parametrize("name", SPECS)
def test_a_stored_policy_gives_the_chunks_that_it_gave(name, unpack):
    policy = load(unpack(name) if "/" in name else name)
    spec, promised = policy.spec, dict(SPECS[name])
    assert {key: list(feature.shape) for key, feature in spec.observations.items()} == promised.pop("observations")
    assert list(spec.agents) == promised.pop("agents")
    assert {key: getattr(spec, key) for key in promised} == promised

    chunks = EXPECTED[f"{name}:chunks"]
    assert_same(predict(policy), chunks)
    if f"{name}:memory" in EXPECTED:
        memory = np.zeros((len(chunks), spec.memory_size), np.float32)
        assert_same(predict(policy, memory=memory), chunks)
        assert_same(predict(policy, memory=memory), EXPECTED[f"{name}:next chunks"])
        assert_same(memory, EXPECTED[f"{name}:memory"])
    if f"{name}:choices" in EXPECTED:  # A chooser shows only in which proposal it takes, so it gets many to take.
        choices = EXPECTED[f"{name}:choices"]
        many = {key: values.repeat(len(choices) // len(chunks), 0) for key, values in history_for(policy).items()}
        assert_same(policy.predict(many, seed=0)[:, 0], choices)
    if f"{name}:ddim chunks" in EXPECTED:
        assert_same(predict(policy.with_sampler("ddim", 3)), EXPECTED[f"{name}:ddim chunks"])
    if f"{name}:path" in EXPECTED:
        assert_same(policy.denoising_path(history_for(policy), seed=0), EXPECTED[f"{name}:path"])


@pytest.mark.parametrize("name", ["checkpoints/cameras", "practice/apex"])
def test_one_row_alone_gives_the_same_chunk_and_the_files_are_left_as_they_were(name, unpack, files_in):
    folder = unpack(name)
    policy, chunks = load(folder), EXPECTED[f"{name}:chunks"]
    row = {key: values[:1] for key, values in history_for(policy).items()}
    assert_same(policy.predict(row, seed=0), chunks[:1, : policy.spec.action_horizon])
    assert files_in(folder) == files_in(V1 / name)


def test_a_stored_policy_remembers_its_environment(unpack):
    result = diffusion_policy.evaluate(unpack("checkpoints/pendulum"), episodes=2, seed=50_000, progress=False)
    assert [episode.length for episode in result.episodes] == [20, 20] and result.episodes[0].total_reward < 0


def test_a_stored_policy_remembers_its_columns_and_which_episodes_it_saw(unpack):
    result = diffusion_policy.evaluate_on_data(unpack("checkpoints/axis-angle"), V1 / "arm.zarr.zip", progress=False)
    assert result.held_out and len(result.errors_by_dimension) == 7
    assert 0 < result.windows <= 20  # One episode of the ten.


def resume(run, name):
    finished = diffusion_policy.train(V1 / f"{RUNS[name]}.zarr.zip", out=run, resume=True, **QUIET)
    assert finished.steps == 6 and {3, 6} <= {line["step"] for line in finished.metrics}
    return finished


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_where_the_release_ended_it(name, unpack):
    """This also needs the same batches, noise, crops and loss. If it fails and the next passes, look at those."""
    run, chunks = resume(unpack(f"runs/{name}"), name), EXPECTED[f"runs/{name}:resumed chunks"]
    assert np.abs(chunks - EXPECTED[f"runs/{name}:chunks"]).max() > 0.01 * np.ptp(chunks)
    assert_same(predict(run.policy), chunks, 5e-4)
    assert_same(predict(load(run.out)), chunks, 5e-4)


@pytest.mark.parametrize("name", RUNS)
def test_each_weight_of_an_interrupted_run_gets_its_own_optimiser_state(name, unpack):
    run = unpack(f"runs/{name}")
    stored.outweigh_gradients(run)
    resume(run, name)
    assert_holds_the_weights(run, EXPECTED[f"runs/{name}:weights"])


@pytest.mark.parametrize("algo", ["apex", "apex-ddpg", "impala", "qmix", "iql"])
def test_each_weight_of_interrupted_practice_gets_its_own_optimiser_state(algo, unpack):
    """The episodes are played anew, and their last bits depend on the processor, so the gradients must not count."""
    run = unpack(f"practice/{algo}")
    stored.outweigh_gradients(run)
    finished = diffusion_policy.practise(out=run, resume=True, **QUIET)
    assert finished.steps == 6
    assert_holds_the_weights(run, EXPECTED[f"practice/{algo}:weights"])
    assert_same(predict(load(run)), predict(finished.policy))


def fine_tune(policy, data, out, **changes):
    changes |= {"steps": 1, "batch_size": 4, "rollouts": 0}
    return diffusion_policy.train(V1 / f"{data}.zarr.zip", init=str(policy), out=out, **changes, **QUIET)


@pytest.mark.parametrize(
    ("name", "data", "start"),
    [
        ("checkpoints/offsets-xyzw", "arm", "checkpoints/offsets-xyzw"),
        ("checkpoints/axis-angle", "arm", "checkpoints/axis-angle"),
        ("checkpoints/body-other-goal", "pusht", "checkpoints/body-other-goal"),
        ("practice/apex-ddpg", "pusht", "checkpoints/planar-state"),  # Without its chooser, it is what it began as.
    ],
)
def test_fine_tuning_starts_from_the_stored_policy(name, data, start, unpack, tmp_path):
    run = fine_tune(unpack(name), data, tmp_path / "tuned", learning_rate=1e-12)
    assert_same(predict(load(run.out)), EXPECTED[f"{start}:chunks"])


@pytest.mark.parametrize(("name", "data"), [("body-image", "pusht"), ("cameras", "arm")])
def test_fine_tuning_a_policy_with_cameras_starts_from_its_weights(name, data, unpack, tmp_path):
    """Its chunks move even without a learning rate, because BatchNorm's statistics do."""
    start = unpack(f"checkpoints/{name}")
    run = fine_tune(start, data, tmp_path / "tuned", learning_rate=1e-12)
    weights = [value for key, value in load_file(start / "model.safetensors").items() if value.ndim > 1]
    assert_holds_the_weights(run.out, stored.quantiles(weights))
    assert predict(load(run.out)).shape == EXPECTED[f"checkpoints/{name}:chunks"].shape
