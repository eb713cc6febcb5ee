"""Other people's recordings get a full profile with no flag, and their guards let the recorded actions through."""

from dataclasses import replace

import numpy as np
import pytest

from diffusion_policy import Policy, Spec, UserError
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.profile.statements import profile_remarks

ROLES = {
    "pusht_cchi_v7_replay.zarr.zip": "pp",
    "robomimic_square_ph.hdf5": "ssssssg",
    "aloha_sim_insertion_human": "ppppppg" * 2,
    "aloha_sim_transfer_cube_human": "ppppppg" * 2,
    "samples/dp3/egg.zarr": "ssssssp",
    "samples/lerobot_v20_gr00t_sim": "p" * 29 + "g" * 5 + "p" * 10,
    "samples/lerobot_v21_cr5_wrist": "vvvvvvg",
    "samples/lerobot_v21_g1_head": "p" * 26,
    "samples/lerobot_v30_rebot_arm": "ppppppg",
}


class Recording(Policy):
    """Plans what was recorded. Its profile has seen every episode but the last."""

    def __init__(self, path):
        with open_source(path) as source:
            layout, self.spans = chosen_layout(source, (), (), images=False), episode_spans(source.episode_ends)
            views = {name: view for name, view in layout.observations.items() if view.feature.kind == "vector"}
            self.vectors = {name: view.read(source) for name, view in views.items()}
            self.actions, observations = (
                layout.action.read(source),
                {name: view.feature for name, view in views.items()},
            )
            spec = Spec(observations=observations, action=layout.action.feature, control_hz=source.fps)
        spans = self.spans[: max(1, len(self.spans) - 1)]
        self.spec, self.row = replace(fit_profile(spec, self.vectors, self.actions, spans), action_horizon=1), 0

    def predict(self, history, seed=None):
        return self.actions[None, self.row : self.row + 1]

    def observation(self):
        return {name: values[self.row] for name, values in self.vectors.items()}


@pytest.mark.parametrize("name", ROLES)
def test_the_profile_is_full_and_a_healthy_replay_is_neither_held_nor_changed(test_data, name):
    policy = Recording(test_data / name)
    assert "".join(role[0] if role else "?" for role in policy.spec.action.roles) == ROLES[name]
    assert not profile_remarks(policy.spec)
    controller, changed = policy.controller(on_late="hold"), []
    for row in range(*policy.spans[-1]):
        policy.row = row
        changed.append(not np.allclose(controller.act(policy.observation()), policy.actions[row], atol=0.01))
        assert not controller.holding
    assert np.mean(changed) < 0.05
    if max(np.abs(values).max() for values in policy.vectors.values()) < 7:  # In radians.
        with pytest.raises(UserError, match="far outside"):
            controller.act({key: np.degrees(values) for key, values in policy.observation().items()})


def test_square_has_the_responses_of_its_controller(test_data):
    spec = Recording(test_data / "robomimic_square_ph.hdf5").spec
    x, _, z, turn, *_ = spec.action.responses
    assert [(each.feature, each.index) for each in (x, z)] == [("obs/robot0_eef_pos", 0), ("obs/robot0_eef_pos", 2)]
    assert (x.scale, z.scale) == pytest.approx((0.0125, 0.0125), rel=0.15)
    assert (turn.feature, turn.frame) == ("obs/robot0_eef_quat", "world")
    found = {
        name: [(each.start, each.kind) for each in feature.rotations] for name, feature in spec.observations.items()
    }
    assert found["obs/object"] == [(3, "xyzw"), (10, "xyzw")] and found["obs/robot0_eef_quat"] == [(0, "xyzw")]
