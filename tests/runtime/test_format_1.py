import numpy as np
import pytest
from onnx import helper, numpy_helper

from diffusion_policy import Feature, Spec
from diffusion_policy.runtime.old_formats import described_export
from diffusion_policy.spec import Rotation


def described(size, action, observed, *, offsets=False, **settings):
    """`action` and `observed` are a scaling's centre and half range."""
    scalers = {"action_scaler": action, "observer.scalers.0": observed}
    tensors = {
        f"{name}.{part}": each[at] for name, each in scalers.items() for at, part in enumerate(["centre", "half_range"])
    }
    tensors |= {"action_scaler.offset_mask": [1] * size} if offsets else {}
    stored = [numpy_helper.from_array(np.float32(values), f"network.{name}") for name, values in tensors.items()]
    graph = helper.make_model(helper.make_graph([], "policy", [], [], stored)).SerializeToString()
    spec = Spec(observations={"arm": Feature("vector", (len(observed[0]),))}, action=Feature("vector", (size,)))
    return described_export(spec, graph, {"training": {"started_from": {"settings": settings}}})


def test_an_action_is_a_position_if_it_covers_what_is_observed_away_from_zero():
    away, around = ([3] * 40, [1] * 40), ([0] * 40, [1] * 40)
    action = described(40, away, away).action
    assert (set(action.roles), set(action.low), set(action.high)) == ({"position"}, {2}, {4})
    assert set(described(40, around, around).action.roles) == set(described(40, around, away).action.roles) == {None}


def test_offsets_and_rotations_come_from_the_flags():
    flags = {"relative_to": "arm[1:2]", "rotations": ["action[1:5]=wxyz"]}
    action = described(6, ([0] * 8, [0.1] * 8), ([0, 5], [1, 2]), offsets=True, **flags).action
    assert action.rotations == (Rotation(1, "wxyz"),) and action.roles == ("position",) * 5 + (None,)
    assert (action.low[0], action.high[0]) == pytest.approx((2, 8))
    assert described(1, ([0], [0.1]), ([0], [1]), offsets=True).action.roles == ("position",)


def test_the_scaling_of_a_fine_tuned_policy_is_of_other_data():
    spec = described(1, ([3], [1]), ([3], [1]), init="monday")
    assert spec.action.low is spec.observations["arm"].low is None
