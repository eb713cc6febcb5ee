"""`view --policy` with depth, clouds and instructions."""

import numpy as np

import diffusion_policy


def test_a_depth_policy_is_shown_around_a_frame_that_is_empty(
    ranged_run, ranged_episodes, write_demos, read_rrd, tmp_path
):
    episode = ranged_episodes[0] | {"depth": ranged_episodes[0]["depth"] * (np.arange(20) != 9)[:, None, None]}
    viewed = diffusion_policy.view(write_demos([episode]), policy=ranged_run[0].policy, save=tmp_path / "a.rrd")
    assert [each.step for each in viewed.events[0] if each.kind == "error"] == [9]
    (saved,) = read_rrd(viewed.path).values()
    crop = next(entity for entity in saved.rows if entity.startswith("/crops/depth/"))
    assert saved.column(crop, "EncodedImage:blob")[0] == [step for step in range(20) if step != 9]


def test_the_plans_follow_the_datasets_instruction_or_the_one_that_is_given(told_run, read_rrd, tmp_path):
    (run, data), first_steps = told_run, []
    for name, instruction in [("own.rrd", None), ("other.rrd", "go to the blue block")]:
        diffusion_policy.view(data, policy=run.policy, episodes=0, instruction=instruction, save=tmp_path / name)
        (saved,) = read_rrd(tmp_path / name).values()
        first_steps.append(saved.numbers("/joints/0/plan")[:3].sum())
    assert first_steps[0] < 0 < first_steps[1]
