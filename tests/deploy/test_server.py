import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import diffusion_policy
from diffusion_policy import Feature, PolicyServer, Spec, UserError
from diffusion_policy.deploy import server as serving
from diffusion_policy.deploy.requests import Responder
from diffusion_policy.runtime.wire import as_numbers, pack, unpack

ROOT = Path(__file__).parents[2]
STATE = np.float32([[100, 120, 200, 300, 1], [104, 122, 200, 300, 1]])


@pytest.fixture(scope="module")
def local():
    return diffusion_policy.load("pusht-state")


@pytest.fixture(scope="module")
def server(local):
    with PolicyServer(local, port=0, api_key="sesame", max_message_mb=0.1) as server:
        yield server


def dial(server, **options):
    return connect(server.url, **{"additional_headers": {"Authorization": "Api-Key sesame"}, "proxy": None} | options)


@pytest.fixture
def bystander(server, local):
    """A client that was there before a test's trouble, and still gets right answers after it."""
    with diffusion_policy.load(server.url, api_key="sesame") as remote:
        yield
        history = {"state": STATE[None]}
        assert remote.predict(history, seed=3) == pytest.approx(local.predict(history, seed=3), abs=1e-3)


def test_the_published_client_with_16_connections(exported, history, tmp_path):
    python = ROOT / ".venv-openpi/bin/python"
    if not python.exists():
        pytest.skip("needs openpi-client in an environment of its own: make .venv-openpi/.ready")
    seen = {name: history[name] for name in ("image", "agent_pos")}
    actions = diffusion_policy.load("pusht-image-improved").predict(seen, seed=range(10))
    np.savez(tmp_path / "requests.npz", actions=actions, **seen)
    with PolicyServer(exported, port=0, api_key="sesame") as server:
        words = [server.url, tmp_path / "requests.npz", "--clients", "16", "--requests", "320", "--api-key", "sesame"]
        output = subprocess.check_output([python, ROOT / "benchmarks/peers/openpi_requests.py", *words], timeout=120)
    assert json.loads(output)["right"] == 320


def test_metadata_health_and_a_plain_reply(server, local):
    assert server.url.startswith("ws://127.0.0.1:")
    with dial(server) as client:
        spec = unpack(client.recv())["spec"]
        assert spec["control_hz"] == 10 and spec["observations"]["state"]["shape"] == [5]
        client.send(pack({"state": STATE.astype(">f8")}))
        reply = unpack(client.recv())
    assert reply.keys() == {"actions"} and as_numbers("actions", reply["actions"]).shape == (8, 2)
    web = http.client.HTTPConnection(server.url.removeprefix("ws://"))
    web.request("GET", "/healthz")
    assert web.getresponse().status == 200


def packed_array(**changes):
    array = {b"__ndarray__": True, b"data": STATE.tobytes(), b"dtype": "<f4", b"shape": [2, 5]}
    return msgpack.packb({"state": array | {key.encode(): value for key, value in changes.items()}})


BAD_REQUESTS = {
    "no 'state'": pack({"stat": STATE}),
    "has shape (3, 5)": pack({"state": STATE[[0, 1, 1]]}),
    "Use true or false": pack({"state": STATE, "_raw": "no"}),
    "has shape (2, 4)": pack({"state": STATE[:, :4]}),
    "dtype '<U": pack({"state": STATE.astype(str)}),
    "dtype '<c8'": pack({"state": STATE.astype("c8")}),
    "dtype '|O'": packed_array(dtype="|O", data=bytes(80)),
    "NaN": pack({"state": STATE * np.nan}),
    "do not make its shape": packed_array(shape=[2**30, 2**30]),
    "39 bytes": packed_array(data=bytes(39)),
    "is a str": pack({"state": "hello"}),
    "not a packed array": pack({"state": {"a": 1}}),
    "not valid msgpack": b"\xc1 garbage",
    "not valid msgpack (Stack": b"\x91" * 5000,
    "too many entries": msgpack.packb([[[]] * 40_000] * 2),
    "is a list": msgpack.packb([1]),
    "is text": "{}",
    "Seeds are whole": pack({"state": STATE, "_seed": -1}),
    "Use 1 to 64": pack({"state": STATE, "_batch": 10**9}),
}


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_a_bad_request_gets_text_and_no_action(server, bystander, message):
    with dial(server) as client:
        client.recv()
        client.send(BAD_REQUESTS[message])
        reply = client.recv(10)
        assert isinstance(reply, str) and message in reply
        client.send(pack({"state": STATE}))
        assert "actions" in unpack(client.recv(10))


@pytest.mark.parametrize("size", [200_000, 30_000_000])
def test_an_oversized_message_closes_that_connection_with_the_reason(server, bystander, size):
    with dial(server) as client:
        client.recv()
        with pytest.raises(ConnectionClosed, match="exceeds limit"):
            client.send(bytes(size))
            client.recv(10)


def test_dropped_connections_leave_room_for_others(server, bystander):
    for _ in range(70):
        with dial(server) as client:
            client.send(pack({"state": STATE}))
            client.socket.shutdown(socket.SHUT_RDWR)
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as raw:
        raw.sendall(b"not HTTP\r\n\r\n")


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_wrong_api_key(server, bystander, key):
    with pytest.raises(UserError, match=r"401.*API key is missing or wrong"):
        diffusion_policy.load(server.url, api_key=key)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "robot.invalid"])
def test_beyond_loopback_a_key_is_made_and_needed(local, monkeypatch, capsys, host):
    serve = serving.websockets.serve  # Whatever the host, the test listens on loopback alone.
    monkeypatch.setattr(serving.websockets, "serve", lambda talk, _, port, **rest: serve(talk, "127.0.0.1", 0, **rest))
    monkeypatch.delenv("DIFFUSION_POLICY_API_KEY", raising=False)
    with PolicyServer(local, host) as server, PolicyServer(local, host) as other:
        url = f"ws://127.0.0.1:{server.url.rpartition(':')[2]}"
        assert f"DIFFUSION_POLICY_API_KEY={server.api_key}\n" in capsys.readouterr().err
        for key in (None, other.api_key):
            with pytest.raises(UserError, match="401"):
                diffusion_policy.load(url, api_key=key)
        with diffusion_policy.load(url, api_key=server.api_key) as remote:
            assert remote.spec == local.spec
    with PolicyServer(local, host, api_key="mine") as given, PolicyServer(local, "localhost") as private:
        assert (given.api_key, private.api_key, capsys.readouterr().err) == ("mine", None, "")


def test_one_frame_without_history_is_answered_as_at_an_episodes_start(history):
    policy = diffusion_policy.load("pusht-image")
    latest = {name: history[name][0, -1] for name in policy.spec.observations}
    for image in (latest["image"], latest["image"].transpose(2, 0, 1)):
        reply = unpack(Responder(policy).answer(pack(latest | {"image": image, "prompt": "push", "_seed": 3})))
        expected = policy.predict({name: np.stack([each, each])[None] for name, each in latest.items()}, seed=3)
        assert as_numbers("actions", reply["actions"]) == pytest.approx(expected[0], abs=1e-3)


def test_a_client_without_a_controller_is_guarded_by_the_server():
    feature = Feature("vector", (1,), low=(0,), high=(4,), change=(1,))
    spec = Spec(observations={"x": feature}, action=feature)
    policy = SimpleNamespace(spec=spec, predict=lambda history, seed: np.float32([[[0], [9], [9], [9]]]))

    def actions(x, **keys):
        return as_numbers("actions", unpack(Responder(policy).answer(pack({"x": np.float32([x]), **keys})))["actions"])

    assert actions(1).ravel().tolist() == [0, 2, 4, 5]
    assert "Entry 0 of 'x' is 90" in Responder(policy).answer(pack({"x": np.float32([90])}))
    assert actions(90, _raw=True).ravel().tolist() == [0, 9, 9, 9]


def test_a_web_page_is_turned_away(server):
    with pytest.raises(InvalidStatus, match="403"), dial(server, origin="http://127.0.0.1"):
        pass


def test_a_remote_policy_evaluates_like_the_local_one(server, command, monkeypatch, short_episodes, tmp_path):
    monkeypatch.setenv("DIFFUSION_POLICY_API_KEY", "sesame")
    flags = ["--episodes", 70, "--sim", "fast", "--seed", 50_000, "--videos", 0, "--latency", 2, "--candidates", 2]
    assert command("eval", server.url, *flags, "--out", "remote").status == 0
    assert command("eval", "pusht-state", *flags, "--out", "local").status == 0
    remote, local = (json.loads((tmp_path / name / "eval.json").read_text()) for name in ("remote", "local"))
    assert remote["score"] == pytest.approx(local["score"], abs=1e-3) and remote["score"] > 0


def test_a_controller_holds_while_the_server_is_away_and_then_goes_on(local):
    with PolicyServer(local, port=0) as first:
        remote = diffusion_policy.load(first.url)
        controller = remote.controller(0, on_late="hold")
        chunk = [controller.act({"state": STATE[1]}) for _ in range(8)]
    assert (controller.act({"state": STATE[1]}) == chunk[-1]).all() and controller.holding
    with pytest.raises(UserError, match="No policy answers"):
        remote.predict({"state": STATE[None]})
    with PolicyServer(local, port=int(first.url.rpartition(":")[2])), remote:
        controller.act({"state": STATE[1]})
        assert not controller.holding


def test_a_reply_that_came_too_late_is_never_taken_for_the_next(local):
    gate = threading.Event()

    class Slow:
        spec = local.spec

        def predict(self, history, seed=None, full=False):
            if seed == 1:
                gate.wait()
            if seed == 3:
                raise RuntimeError("a secret")
            return np.full((1, 15, 2), seed)

    with PolicyServer(Slow(), port=0) as server, diffusion_policy.load(server.url, timeout_s=1) as remote:
        with pytest.raises(UserError, match="no reply in 1 s"):
            remote.predict({"state": STATE[None]}, seed=1)
        gate.set()
        assert (remote.predict({"state": STATE[None]}, seed=2) == 2).all()
        with pytest.raises(UserError, match="server's log") as refusal:
            remote.predict({"state": STATE[None]}, seed=3)
        assert "secret" not in str(refusal.value)


def test_a_server_that_stops_reading_does_not_block_the_client_for_good():
    spec = Spec(observations={"camera": Feature("image", (2000, 2000, 3))}, action=Feature("vector", (1,)))
    program = "import sys; from websockets.sync.server import serve\n"
    program += "with serve(lambda c: (c.send(bytes.fromhex(sys.argv[1])), c.recv()), '127.0.0.1', 0) as server:\n"
    program += "    print(server.socket.getsockname()[1], flush=True); server.serve_forever()"
    words = [sys.executable, "-c", program, Responder(SimpleNamespace(spec=spec)).metadata(2**30).hex()]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            remote = diffusion_policy.load(f"ws://127.0.0.1:{int(server.stdout.readline())}", timeout_s=2)
            server.send_signal(signal.SIGSTOP)
            with pytest.raises(UserError, match="Lost"):
                remote.predict({"camera": np.zeros((1, 2, 2000, 2000, 3), np.uint8)})
        finally:
            server.kill()


def test_a_port_in_use(server, command):
    done = command("serve", "pusht-state", "--port", server.url.rpartition(":")[2])
    assert done.status == 2 and "Choose another --port" in done.err


def test_the_command_serves_the_example_loop(exported):
    command = [sys.executable, "-m", "diffusion_policy", "serve", exported, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split(" at ")[-1].split(". ")[0]
            example = [sys.executable, ROOT / "examples/robot_loop.py", "--url", url, "--seconds", "2"]
            assert "Stopped after 20 steps at 10 Hz" in subprocess.check_output(example, text=True, timeout=120)
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 130
