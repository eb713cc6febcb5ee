"""What the server does for its clients: other names, a default prompt, a slower pace, and trials."""

import io
import json
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.sync.client import connect

import diffusion_policy
from diffusion_policy import Feature, Policy, PolicyServer, Spec, UserError
from diffusion_policy.datasets.formats.zarr.trials import TrialSource
from diffusion_policy.deploy.clients import Client, Service
from diffusion_policy.deploy.requests import KeyMap, Responder
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics
from diffusion_policy.runtime.trials.arrays import as_jpeg
from diffusion_policy.runtime.wire import as_numbers, pack, unpack
from diffusion_policy.spec import Response

OPENPI = Path(__file__).parents[2] / ".venv-openpi/bin/python"
FRAME = np.full((136, 136, 3), 90, np.uint8)


class Reach(Policy):
    """Moves its first joint on by 1 a step, or back when it is told to, and turns a wheel as fast as it is bright."""

    def __init__(self, reads=-1):
        profile = {"low": (-50, -1), "high": (50, 1)}
        state = Feature("vector", (2,), **profile)
        responses = (Response("state", 0), None)
        action = Feature("vector", (2,), change=(1, 1), roles=("position", "velocity"), responses=responses, **profile)
        observations = {
            "state": state,
            "eye": Feature("image", FRAME.shape),
            "task": Feature("text", (), ("on", "back")),
        }
        self.spec, self.reads = Spec(observations=observations, action=action, action_horizon=4, control_hz=10), reads
        self.about = {
            "usual": TrainingStatistics({}, None, None, 1000, {"eye": None}, starts=np.float32([[10, 0]])).to_plain()
        }

    def predict(self, history, seed=None, full=False):
        steps = np.arange(1, 16 if full else 5) * (1 if history["task"][0, -1] == "on" else -1)
        wheel = history["eye"][0, self.reads].mean() / 180
        return np.float32([[[history["state"][0, -1, 0] + step, wheel] for step in steps]])


def ask(responder, client=None, **request):
    reply = responder.answer(pack({"eye": FRAME, "prompt": "on"} | request), client)
    return reply if isinstance(reply, str) else as_numbers("actions", unpack(reply)["actions"])


OPENPI_LOOP = """
import json, sys
import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

client = WebsocketClientPolicy(sys.argv[1])
broker, joint, sent = ActionChunkBroker(client, client.get_server_metadata()["chunk_length"]), -10.0, []
for _ in range(120):
    images = {"cam_high": np.full((3, 136, 136), 90, np.uint8)}
    request = {"observation/joint_position": np.array([7, joint]), "observation/gripper": 0.5, "images": images}
    sent.append(broker.infer(request)["actions"].tolist())
    joint = sent[-1][0]
print(json.dumps(sent))
"""


def test_an_unchanged_openpi_client_is_eased_in_slowed_and_recorded(tmp_path):
    if not OPENPI.exists():
        pytest.skip("needs openpi-client in an environment of its own: make .venv-openpi/.ready")
    keys = {"state": "observation/joint_position[1]+observation/gripper", "eye": "images/cam_high"}
    options = {"keys": keys, "default_prompt": "back", "speed": 0.5, "ease_in": True, "record": tmp_path}
    with PolicyServer(Reach(), port=0, **options) as server:
        sent = np.array(json.loads(subprocess.check_output([OPENPI, "-c", OPENPI_LOOP, server.url], timeout=60)))
        server.mark(True)
    # Easing takes half of the recorded change a step, and each step takes two calls.
    np.testing.assert_allclose(sent[:80], np.column_stack([-10 + 0.25 * np.arange(1, 81), np.zeros(80)]), atol=1e-3)
    np.testing.assert_allclose(sent[80:], np.column_stack([10 - 0.5 * np.arange(1, 41), np.full(40, 0.25)]), atol=1e-3)
    with TrialSource(tmp_path) as source:
        assert source.read_all("trial/easing")[:, 0].tolist() == [1] * 10 + [0] * 5 and source.trials[0].success
        assert source.instructions().distinct == ("back",) and source.plans(0).steps.tolist() == [10, 11, 12, 13, 14]
        np.testing.assert_allclose(source.sent(0).actions, sent)
    with pytest.raises(UserError, match="lack some of their steps"):  # It has one observation for each chunk.
        diffusion_policy.open_data(tmp_path)


def test_a_missing_key_says_what_was_sent_and_how_to_map_it():
    reply = ask(Responder(Reach()), observation={"joints": np.zeros(2)})
    assert "'observation/joints'" in reply and """--keys '{"state": "KEY"}'""" in reply
    mapped = Responder(policy := Reach(), keys=KeyMap(policy, {"state": "a+b", "task": "goal"}, "back"))
    assert "no 'a+b'" in ask(mapped, a=np.zeros(1))
    assert "has shape (3,)" in ask(mapped, a=np.zeros(1), b=np.zeros(2))
    for told, first in [({}, 1), ({"prompt": " "}, -1), ({"prompt": None}, -1), ({"goal": "back"}, -1)]:
        assert ask(mapped, a=np.zeros((2, 1)), b=np.zeros((2, 1)), **told)[0, 0] == first
    assert ask(mapped, state=np.zeros(2), _raw=True)[0, 0] == 1  # Our own client has the policy's names.
    with pytest.raises(UserError, match="The features are state, eye, task"):
        KeyMap(policy, {"observation/image": "eye"})
    policy.spec = replace(policy.spec, observations={"state": policy.spec.action})
    with pytest.raises(UserError, match="takes no instruction"):
        KeyMap(policy, None, "on")


@pytest.mark.parametrize(("reads", "warnings"), [(-1, 0), (0, 1)])
def test_single_observations_are_warned_of_only_if_the_policy_reads_older_ones(reads, warnings, caplog):
    responder = Responder(Reach(reads))
    for _ in range(2):
        ask(responder, state=np.zeros(2))
    assert caplog.text.count("sees no motion") == warnings


def test_a_chunk_is_cut_and_interpolated_to_the_clients_rate():
    responder = Responder(policy := Reach(), Service(policy, control_hz=40, action_horizon=2))
    np.testing.assert_allclose(ask(responder, state=np.float32([3, 0])), [[3 + n / 4, 0.5] for n in range(1, 9)])
    assert "cannot take _committed" in ask(responder, state=np.zeros(2), _committed=np.zeros((1, 2)))


def test_interpolated_chunks_join_without_a_step_back_on_a_robot_that_lags():
    policy = Reach()
    action = replace(policy.spec.action, responses=(Response("state", 0, lag=3), None), change=(2, 1))
    policy.spec, plan = replace(policy.spec, action=action), policy.predict
    policy.predict = lambda history, seed: plan(history) + np.float32([2, 0])  # It has learnt to lead by the lag.
    service = Service(policy, control_hz=40)
    responder, client, joint, sent = Responder(policy, service), Client(service), -40.0, []
    for _ in range(5):
        for target, _ in ask(responder, client, state=np.float32([joint, 0])):
            sent.append(target)
            joint += (target - joint) / 9  # It trails by two steps of the policy.
    assert np.diff(sent[32:]) == pytest.approx(0.25, abs=0.05)


def test_a_blocked_robot_gets_an_error_and_a_silence_begins_another_episode(tmp_path, monkeypatch):
    service = Service(policy := Reach(), ease_in=True, action_horizon=1, record=tmp_path)
    responder, client = Responder(policy, service), Client(service)
    replies = [ask(responder, client, state=np.float32([-30, 0])) for _ in range(30)]
    assert replies[0].tolist() == [[-29.5, 0]] and "does not follow" in replies[-1]
    monkeypatch.setattr(client, "_episode_deadline", 0)
    assert [ask(responder, client, state=np.float32([10 + n, 0]))[0, 0] for n in range(3)] == [11, 12, 13]
    service.recorder.mark(True)
    service.close()
    with diffusion_policy.open_data(tmp_path) as source:  # With one step a request, a trial is data.
        assert source.episode_numbers.tolist() == [1] and source.read_all("action")[:, 0].tolist() == [11, 12, 13]


def test_refusals_and_a_stall_never_lead_a_robot_back_and_a_refused_run_changes_no_mark(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("diffusion_policy.deploy.clients.time", SimpleNamespace(monotonic=lambda: clock.now))
    service = Service(policy := Reach(), ease_in=True, record=tmp_path)
    responder, client = Responder(policy, service), Client(service)
    assert ask(responder, client, state=np.float32([10, 0]))[0, 0] == 11
    for clock.now in range(1, 9):
        assert "NaN" in ask(responder, client, state=np.float32([np.nan, 0]))
    for clock.now in (9, 60):
        assert ask(responder, client, state=np.float32([30, 0]))[0, 0] == 31
    for success in (False, True):  # The trial that is running is known to be the right one.
        service.recorder.mark(success)
    client.end_episode()
    assert "NaN" in ask(responder, state=np.float32([np.nan, 0]))
    with pytest.raises(UserError, match="already marked as a success"):
        service.recorder.mark(False)
    service.close()
    with TrialSource(tmp_path) as source:
        assert source.episode_ends.tolist() == [2, 3] and [each.success for each in source.trials] == [None, True]


def test_our_controller_keeps_to_the_servers_options_and_sends_it_every_step(tmp_path):
    with PolicyServer(Reach(), port=0, speed=0.5, action_horizon=2, record=tmp_path / "there") as server:
        remote = diffusion_policy.load(server.url)
        for speed, record, moves in [(1, None, 0.5), (0.25, tmp_path / "here", 0.25)]:
            controller, sent = remote.controller(speed=speed, record=record), [np.zeros(2)]
            for _ in range(16):
                sent.append(controller.act({"state": sent[-1], "eye": FRAME, "task": "on"}))
            assert np.diff(sent, axis=0)[:, 0] == pytest.approx(moves)
            controller.mark(speed == 1)
        controller.close()
    with TrialSource(tmp_path / "there") as there, TrialSource(tmp_path / "here") as here:
        assert [(each.success, each.speed, each.ended) for each in there.trials] == [
            (True, 0.5, True),
            (False, 0.25, True),
        ]
        assert there.episode_ends.tolist() == [8, 12] and there.plans(0).steps.tolist() == [0, 2, 4, 6]
        for key in here.columns:
            np.testing.assert_array_equal(there.read(key, 8, 12), here.read_all(key))
        assert here.policy == there.policy
    with PolicyServer(Reach(), port=int(server.url.rpartition(":")[2])), remote:
        remote.close()
        with pytest.raises(UserError, match="another speed"):
            remote.controller().act({"state": sent[-1], "eye": FRAME, "task": "on"})


def test_entries_that_do_not_fit_the_spec_are_refused_and_two_robots_are_not_mixed(tmp_path):
    start = {"entry": "Start", "speed": 1, "control_hz": 10, "action_horizon": 4}
    seen = {"state": np.zeros(2), "eye": as_jpeg(FRAME), "task": "on"}
    step = {
        "entry": "Step",
        "time_s": 0,
        "observation": seen,
        "action": np.zeros(2),
        "plan": None,
        "holding": False,
        "easing": False,
    }
    bad = [
        step | {"observation": seen | change} for change in ({"eye": as_jpeg(FRAME[1:])}, {"eye": b"no"}, {"task": 3})
    ]
    bad += [step | {"action": np.zeros(3)}, step | {"time_s": np.nan}, {"entry": "Erase"}]

    def send(link, *entries):
        link.send(pack({"_trial": [pack(each) for each in entries]}))
        return link.recv(10)

    server = PolicyServer(Reach(), port=0, record=tmp_path)
    with server, connect(server.url, proxy=None) as one, connect(server.url, proxy=None) as other:
        one.recv(), other.recv()
        assert unpack(send(one, start, step)) == {"recorded": True}
        assert all("cannot be read" in send(one, step, each) for each in bad)
        assert "another client" in send(other, start, step) + send(other, {"entry": "Mark", "success": True})
    with TrialSource(tmp_path) as source:
        assert source.steps == 1 and source.trials[0].success is None


def test_serve_marks_what_is_typed(command, monkeypatch, tmp_path):
    def typing():
        with diffusion_policy.load(servers[0].url) as remote:
            for line in ("s\n", "what\n", "F\n", "s 7\n"):
                controller = remote.controller()
                controller.act({"state": [0, 0], "eye": FRAME, "task": "on"})
                controller.close()
                yield line

    servers, enter = [], PolicyServer.__enter__
    monkeypatch.setattr(PolicyServer, "__enter__", lambda server: servers.append(server) or enter(server))
    monkeypatch.setattr(PolicyServer, "wait", lambda _: None)
    load = diffusion_policy.load
    monkeypatch.setattr(
        "diffusion_policy.tasks.loading.load", lambda name, **more: Reach() if name == "reach" else load(name, **more)
    )
    monkeypatch.setattr("sys.stdin", typing())
    done = command("serve", "reach", "--port", 0, "--record", "trials")
    assert done.status == 0 and "Trial 0: success. So far 1 of 1 succeeded." in done.out and "no trial 7" in done.err
    monkeypatch.setattr("sys.stdin", io.StringIO("f 1\nu 1\ns\n"))
    assert command("mark", "trials").out.endswith("Trial 3: success. So far 2 of 3 succeeded. Not marked: 1.\n")
    assert "already marked as a success" in command("mark", "trials", "failure").err
    assert command("mark", "trials", "failure", "--trials", 0, 9).status == 2
    assert "So far 4 of 4" in command("mark", "trials", "success", "--trials", 1, 2).out
