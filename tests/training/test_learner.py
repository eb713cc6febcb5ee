import numpy as np
import pytest
import torch

from diffusion_policy.models.ddpm import schedule
from diffusion_policy.tasks.pusht.scene import GOAL, POSE
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare


def test_a_hindsight_goal_is_a_later_pose_of_the_same_episode(write_demos):
    rows = np.arange(300, dtype=np.float32).reshape(3, 100, 1)  # Every number of a row is the row's index.
    data = write_demos([{"state": episode.repeat(5, 1), "action": episode.repeat(2, 1)} for episode in rows])
    given = {"preset": "state", "data": str(data), "env": "pusht", "holdout": 0.1, "symmetry": False}
    learner, _ = prepare(given, ProcessGroup(torch.device("cpu")))
    [hindsight], batch = learner.transforms, learner.data.batch(learner.data.training, ["state", POSE])
    hindsight(batch)
    history, actions = batch.history, batch.actions
    now, goal = history[POSE][:, -1, 0], history[GOAL][:, -1, 0]
    last = now // 100 * 100 + 89  # The last ten rows are held out.
    assert torch.equal(now, history["state"][:, -1, 2])
    assert ((now < goal) & (goal <= last)).all()
    assert 0.6 < (goal == last).float().mean() < 0.95
    assert (actions[:, :, 0] <= goal[:, None]).all()
    assert not prepare(given | {"hindsight": False}, learner.group)[0].transforms


def test_two_networks_side_by_side_learn_what_they_learn_in_turn(train_tiny, pusht_zarr):
    threads = torch.get_num_threads()
    one, two = (
        train_tiny(pusht_zarr, preset="fast", steps=5, threads=count).policy.network.state_dict() for count in (1, 2)
    )
    torch.testing.assert_close(one, two, atol=0, rtol=0)
    assert torch.get_num_threads() == threads


def test_the_stronger_weight_decay_applies_only_in_the_second_stage(train_default):
    def size(**changes):
        network = train_default(steps=8, warmup_steps=0, **changes).policy.network
        return network.denoiser.blocks[0][1].weight.norm()

    assert size(stored_share=0, stored_decay=100) == size(stored_share=0)
    assert size(stored_share=0.75, stored_decay=100) < 0.99 * size(stored_share=0.75)


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        ("tiny_zarr", {"set": {"objects.count": 0}}),
        ("pusht_zarr", {"preset": "fast"}),
        ("pusht_zarr", {"preset": "fast", "body_frame": False, "frames_in_memory_gb": 0}),
        ("pusht_zarr", {"preset": "classic"}),
    ],
)
def test_an_update_never_reads_a_value_back_from_its_device(monkeypatch, request, data, changes):
    """A meta tensor has no values, so what would make a GPU wait raises instead."""
    request.addfinalizer(schedule.cache_clear)  # The shared one follows its input to the device.
    adamw = torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda *args, fused, **options: adamw(*args, **options))
    settings = {"data": str(request.getfixturevalue(data)), "batch_size": 4, **changes}
    learner, _ = prepare(settings, ProcessGroup(torch.device("meta")))
    assert all(column.is_meta for column in learner.data.columns.values())
    assert all(loss.is_meta for loss in learner.update(0, 1e-3).values())
