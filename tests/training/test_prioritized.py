from pathlib import Path

import numpy as np
import pytest
import torch

from diffusion_policy.errors import CheckpointError, NonFiniteError, SettingsError
from diffusion_policy.training.learner import Learner, PrioritizedOrder
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.setup import prepare

CPU = torch.device("cpu")
WEIGHTS = "checkpoint/model.safetensors"


@pytest.fixture
def learner_with(tiny_zarr):
    def learner_with(group=None, **changes):
        tiny = {"data": (str(tiny_zarr),), "set": {"objects.count": 0}, "batch_size": 4, "prioritized": True}
        return prepare(tiny | changes, group or ProcessGroup(CPU))[0]

    return learner_with


def test_hard_windows_are_drawn_more_and_the_weights_undo_that():
    order, true_losses = PrioritizedOrder(100, 64, 0, CPU), torch.where(torch.arange(100) < 10, 2.0, 0.05)
    batches, means = [], []
    for step in range(300):
        batches.append(order.advance(step, 1.0)[0])
        means.append(order.weigh(true_losses[batches[-1]].repeat(2)))
    hard = (torch.stack(batches[50:]) < 10).float()
    expected = 10 * 2.01**0.6 / (10 * 2.01**0.6 + 90 * 0.06**0.6)
    assert hard[:, :32].mean() == pytest.approx(expected, abs=0.02)  # The half that is mirrored is like the other.
    assert hard[:, 32:].mean() == pytest.approx(expected, abs=0.02)
    assert torch.stack(means[50:]).mean() == pytest.approx(true_losses.mean().item(), rel=0.02)


def test_a_priority_is_the_mean_over_the_noise_draws_of_its_window():
    order = PrioritizedOrder(4, 4, 0, CPU)
    numbers = order.advance(0, 0.0)[0]
    order.weigh(torch.cat([numbers + 0.0, numbers + 2.0]))
    np.testing.assert_allclose(order.state()["priorities"], (np.arange(4) + 1.01) ** 0.6)


def test_an_interrupted_run_resumes_to_the_same_weights(train_default, tmp_path, monkeypatch):
    options = {"steps": 8, "save_every_s": 0, "prioritized": True}
    update, progresses = Learner.update, []

    def update_or_stop(self, step, rate, progress):
        progresses.append(progress)
        if len(progresses) == 8 + 5:
            raise KeyboardInterrupt
        return update(self, step, rate, progress)

    monkeypatch.setattr(Learner, "update", update_or_stop)
    train_default(out=tmp_path / "whole", **options)
    assert progresses == [step / 8 for step in range(8)]
    with pytest.raises(KeyboardInterrupt):
        train_default(out=tmp_path / "parts", **options)
    train_default(out=tmp_path / "parts", resume=True, **options)
    assert progresses[13:] == progresses[4:8]
    assert (tmp_path / "parts" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


def test_streaming_reads_ahead_the_frames_of_the_next_batch(learner_with, monkeypatch):
    learner, used, fetched = learner_with(frames_in_memory_gb=0), [], []
    data, batch = learner.data, learner.data.batch
    monkeypatch.setattr(data, "prefetch", lambda windows, names: fetched.append(windows))
    monkeypatch.setattr(data, "batch", lambda windows, *rest: used.append(windows) or batch(windows, *rest))
    for step in range(3):
        learner.update(step, 1e-3, step / 3)
    for rows, windows in zip(fetched[:-1], used[1:], strict=True):
        assert torch.equal(rows, windows)


def test_it_is_off_by_default_and_cannot_be_turned_on_midway(learner_with):
    assert not any(preset.changes.get("prioritized") for preset in PRESETS.values())
    plain = learner_with(prioritized=False)
    plain.update(0, 1e-3)
    with pytest.raises(CheckpointError, match="lacks the priorities"):
        learner_with().restore(plain.state(), Path("resume.safetensors"))


def test_priorities_start_afresh_if_training_now_takes_other_windows(caplog):
    order = PrioritizedOrder(5, 8, 0, CPU)
    order.restore(PrioritizedOrder(100, 8, 0, CPU).state(), Path("resume.safetensors"))
    assert order.advance(0, 0.0)[0].max() < 5 and "start afresh" in caplog.text


def test_several_processes_are_refused(learner_with):
    group = ProcessGroup(CPU)
    group.size = 2
    with pytest.raises(SettingsError, match="Train in one process"):
        learner_with(group=group)


def test_a_diverging_run_gets_the_usual_message(train_default, monkeypatch):
    weigh = PrioritizedOrder.weigh
    monkeypatch.setattr(PrioritizedOrder, "weigh", lambda self, losses: weigh(self, losses * torch.nan))
    with pytest.raises(NonFiniteError, match="--learning-rate"):
        train_default(prioritized=True)
