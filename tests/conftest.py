import hashlib
import json
import os
import signal
import socket
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy.cli import main
from diffusion_policy.datasets.writer import write_episodes

# Read when huggingface_hub is first imported.
os.environ["HF_HUB_OFFLINE"] = "1"

WORDS = "go to the red blue green block head for cube fold laundry"
SIDE = 96
TINY_UNET = {"denoiser.widths": [8, 16], "condition.width": 16}
TINY = {
    "batch_size": 4,
    "auxiliary_batch_size": 4,
    "warmup_steps": 0,
    "rollouts": 0,
    "checks": 1,
    "holdout_windows": 4,
    "device": "cpu",
    "threads": 1,
}


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Nothing reaches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIFFUSION_POLICY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("DIFFUSION_POLICY_TEST_DATA")
    if not folder:
        pytest.skip("needs other people's datasets: set DIFFUSION_POLICY_TEST_DATA to the folder that holds them")
    return Path(folder)


@pytest.fixture(scope="session")
def human_zarr(test_data):
    return test_data / "pusht_cchi_v7_replay.zarr.zip"


@pytest.fixture(scope="session")
def pusht_episodes():
    """Ten episodes of twelve steps in which the pusher heads for the block."""
    from pusht_sim import PushTEnv

    env, episodes = PushTEnv(legacy=True, render_action=False), []
    for seed in range(10):
        state, rows = env.reset(seed=seed)[0], []
        for _ in range(12):
            action = state[:2] + np.clip(state[2:4] - state[:2], -30, 30)
            rows.append((env.render(), state.astype(np.float32), action.astype(np.float32)))
            state = env.step(action)[0]
        episodes.append(dict(zip(("img", "state", "action"), map(np.stack, zip(*rows, strict=True)), strict=True)))
    return episodes


@pytest.fixture(scope="session")
def write_demos(tmp_path_factory):
    def write_demos(episodes, name="demos.zarr", **attributes):
        path = tmp_path_factory.mktemp("demos") / name
        write_episodes(path, episodes, attributes)
        return path

    return write_demos


@pytest.fixture(scope="session")
def pusht_zarr(write_demos, pusht_episodes):
    return write_demos(pusht_episodes)


def textured_square(seed, size):
    """A texture with corners to follow."""
    cells = np.random.default_rng(seed).integers(130, 256, (size // 3, size // 3, 3), dtype=np.uint8)
    return cells.repeat(3, 0).repeat(3, 1)


def paste(frame, texture, centre):
    import cv2

    move = np.float32([[1, 0, centre[0] - (len(texture) - 1) / 2], [0, 1, centre[1] - (len(texture) - 1) / 2]])
    cover = cv2.warpAffine(np.ones(texture.shape, np.float32), move, (SIDE, SIDE))
    frame[:] = (1 - cover) * frame + cv2.warpAffine(texture.astype(np.float32), move, (SIDE, SIDE))


def wander(generator, steps, size):
    """Smooth, within about [-1, 1]."""
    rates, phases = generator.uniform(0.06, 0.16, size), generator.uniform(0, 7, size)
    return np.sin(np.arange(steps)[:, None] * rates + phases)


@pytest.fixture(scope="session")
def room():
    import cv2

    return cv2.resize(np.random.default_rng(0).integers(20, 70, (12, 12, 3), dtype=np.uint8), (SIDE, SIDE))


@pytest.fixture(scope="session")
def film_arms(room):
    """Planar arms of two links, known only by their angles. The elbows move too. `hands` holds the true pixels."""

    def film_arms(arms, episodes=6, steps=60, seed=0, room=room, shift=(0, 0)):
        generator, filmed = np.random.default_rng(seed), []
        for _ in range(episodes):
            angles = 0.5 * wander(generator, steps + 1, 2 * arms).reshape(-1, arms, 2) + [-0.5, 1.1]
            links = 20 * np.stack([np.cos(angles.cumsum(-1)), np.sin(angles.cumsum(-1))], -1)
            links[:, 1:, :, 0] *= -1
            places = np.array([[0, 48], [SIDE, 48]])[:arms, None] + links.cumsum(2) + shift
            frames = np.repeat(room[None], steps, 0)
            for frame, (elbows, hands) in zip(frames, places.transpose(0, 2, 1, 3), strict=False):
                for arm in range(arms):
                    paste(frame, textured_square(arm, 6), elbows[arm])
                    paste(frame, textured_square(2 + arm, 12), hands[arm])
            joints = angles.reshape(steps + 1, -1).astype(np.float32)
            hands = places[:-1, :, 1].reshape(steps, -1).astype(np.float32)
            filmed.append({"camera": frames, "q": joints[:-1], "action": joints[1:], "hands": hands})
        return filmed

    return film_arms


def film_slider(room, episodes, steps, side, reach):
    """A hand whose state is its pixel in tenths, moved by velocities, with a switch. It keeps within `reach` pixels."""
    generator, filmed = np.random.default_rng(0), []
    for _ in range(episodes):
        path = 2 * reach + reach * wander(generator, steps + 1, 2)
        frames = np.repeat(room[None], steps, 0)
        for frame, centre in zip(frames, path, strict=False):
            paste(frame, textured_square(2, 12), centre)
        actions = np.float32(np.column_stack([np.diff(path, axis=0) / 5, np.arange(steps) > steps // 2]))
        filmed.append({"camera": frames[:, :side, :side].copy(), "q": np.float32(10 * path[:-1]), "action": actions})
    return filmed


@pytest.fixture(scope="session")
def slider_zarr(write_demos, room):
    return write_demos(film_slider(room, episodes=4, steps=60, side=SIDE, reach=22))


@pytest.fixture(scope="session")
def tiny_episodes(room):
    """Ten episodes of 24 steps with a camera and a state. They are small, but the default recipe finds their hand."""
    return film_slider(room, episodes=10, steps=24, side=48, reach=12)


@pytest.fixture(scope="session")
def tiny_zarr(write_demos, tiny_episodes):
    return write_demos(tiny_episodes)


@pytest.fixture
def tiny_history(tiny_episodes):
    return {key: np.stack([episode[key][4:6] for episode in tiny_episodes]) for key in ("camera", "q")}


@pytest.fixture(scope="session")
def train_tiny(tmp_path_factory):
    """`train` for three small updates, unless a budget is given. Naming a preset also shrinks its UNet."""

    def train_tiny(data, **changes):
        budget = {} if changes.keys() & {"minutes", "epochs"} else {"steps": 3}
        changes.setdefault("out", tmp_path_factory.mktemp("run"))
        unet = changes.get("preset", "arm") != "arm" and changes.get("denoiser") != "transformer"
        changes["set"] = (TINY_UNET if unet else {}) | changes.get("set", {})
        return diffusion_policy.train(data, progress=False, **TINY | budget | changes)

    return train_tiny


@pytest.fixture(scope="session")
def train_default(train_tiny, tiny_zarr):
    """`train_tiny` with the default recipe on `tiny_zarr`. It skips the search for objects, which takes seconds."""
    return lambda data=tiny_zarr, **changes: train_tiny(data, set={"objects.count": 0}, **changes)


@pytest.fixture(scope="session")
def tiny_flags():
    """The settings of `train_tiny` as words of a command line."""
    return [word for name, value in TINY.items() for word in (f"--{name.replace('_', '-')}", str(value))]


@pytest.fixture(scope="session")
def tiny_unet_flags(tiny_flags):
    """`tiny_flags` for a preset that has a UNet."""
    return ["--set", *(f"{name}={value}" for name, value in TINY_UNET.items()), *tiny_flags]


@pytest.fixture(scope="session")
def default_flags(tiny_zarr, tiny_flags):
    """The data and the settings of `train_default` as words of a command line."""
    return ["--data", str(tiny_zarr), "--set", "objects.count=0", *tiny_flags]


@pytest.fixture(scope="session")
def default_run(train_default):
    """Shared between tests: copy its folder before changing it."""
    return train_default(steps=6)


@pytest.fixture(scope="session")
def image_run(train_tiny, pusht_zarr):
    """Shared between tests: copy its folder before changing it."""
    return train_tiny(pusht_zarr, preset="fast", steps=6)


@pytest.fixture(scope="session")
def state_run(train_tiny, pusht_zarr):
    """Shared between tests: copy its folder before changing it."""
    return train_tiny(pusht_zarr, preset="state", steps=6)


@pytest.fixture
def history(pusht_episodes):
    """Ten rows of two steps, with what either kind of Push-T policy observes."""
    image, state = (np.stack([episode[key][4:6] for episode in pusht_episodes]) for key in ("img", "state"))
    return {"image": image, "agent_pos": state[..., :2].copy(), "state": state}


@pytest.fixture
def short_episodes(monkeypatch):
    """Ends Push-T episodes after 20 steps, for tests of what surrounds a rollout."""
    monkeypatch.setattr("diffusion_policy.tasks.pusht.task.PushT.max_steps", 20)
    return 20


@pytest.fixture
def blank_plots(monkeypatch):
    """Drawing a run's curves takes longer than a tiny run does."""
    import matplotlib.figure
    import matplotlib.image

    def savefig(figure, file, **options):
        matplotlib.image.imsave(file, np.zeros((1, 1)), format="png")

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", savefig)


@pytest.fixture(scope="session")
def files_in():
    """Every file under a folder with its content, apart from the lock."""

    def files_in(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    return files_in


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `diffusion-policy` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        if words and words[0] == "serve":  # It sets its own for the rest of the process.
            signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.fixture(scope="session")
def imagenet_file(tmp_path_factory):
    import safetensors.torch
    import torch

    from diffusion_policy.encoders.resnet import ResNet18

    stored = {
        key: value + torch.rand_like(value) / 1000 if value.is_floating_point() else value
        for key, value in ResNet18(pretrained=True).state_dict().items()
    }
    path = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    safetensors.torch.save_file(stored | {"fc.weight": torch.zeros(1000, 512)}, path)
    return path


@pytest.fixture(scope="session")
def two_demonstrations(tmp_path_factory):
    """Makes a Meta-World dataset with two episodes in place of ten. Its name then finds it, in a cache of its own."""
    cache = tmp_path_factory.mktemp("short-cache")

    def two_demonstrations(name, monkeypatch):
        monkeypatch.setenv("DIFFUSION_POLICY_CACHE", str(cache))
        monkeypatch.setattr("diffusion_policy.tasks.metaworld.task.MetaWorldTask.demonstrations", 2)
        return diffusion_policy.open_data(name)

    return two_demonstrations


@pytest.fixture(scope="session")
def sentence_model(tmp_path_factory):
    """A BERT of one thin layer, in which a sentence is about the mean of its words."""
    transformers = pytest.importorskip("transformers")
    import torch

    folder, words = tmp_path_factory.mktemp("sentences"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes))
        torch.nn.init.normal_(model.embeddings.word_embeddings.weight)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def sha(content):
    return hashlib.sha1(content).hexdigest()


def hub_answer(hub, path):
    """(status, headers, body). As on the Hub, anyone may list a gated dataset, and only its files are refused."""
    listing = path.startswith("/api/")
    before, _, rest = path.partition("/someone/push/")
    if not rest or before not in hub.routes:
        return 401, {"X-Error-Code": "RepoNotFound"}, b""
    verb, revision, name = (*rest.split("/", 2), "")[:3]
    if revision in hub.failing:
        return 503, {}, b""
    known = [each for each in hub.revisions if revision in (each, sha(each.encode()))]
    if not known:
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    files, commit = hub.revisions[known[0]], sha(known[0].encode())
    if listing:
        tree = [{"type": "file", "path": key, "size": len(each), "oid": sha(each)} for key, each in files.items()]
        about = {"id": "someone/push", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        return 200, {}, json.dumps(tree if verb == "tree" else about).encode()
    if hub.gated:
        return hub.gated, {"X-Error-Code": "GatedRepo"}, b""
    hub.fetched.add(name)
    return 200, {"X-Repo-Commit": commit, "ETag": f'"{sha(files[name])}"'}, files[name]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub on loopback. Its one repository, someone/push, is a dataset until `routes` change."""
    constants = pytest.importorskip("huggingface_hub.constants")
    files = {}
    hub = SimpleNamespace(files=files, revisions={"main": files}, gated=None, failing=(), fetched=set())
    hub.routes = ("/api/datasets", "/datasets")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub_answer(hub, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def only_the_stand_in(host, port, *others, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"The client asked for {host}.")
            return resolve(host, port, *others, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        monkeypatch.setenv("no_proxy", "*")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        hub.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.chdir(tmp_path)
        yield hub
        server.shutdown()


def _values(name, column):
    return [cell[0].values.to_numpy() for cell in column] if name.endswith(":blob") else column.to_pylist()


class Saved:
    """One recording of an .rrd file, as Rerun's own reader gives it."""

    def __init__(self, chunks):
        self.rows = defaultdict(list)
        for chunk in chunks:
            batch = chunk.to_record_batch()
            columns = {name: _values(name, batch[name]) for name in batch.schema.names}
            self.rows[chunk.entity_path] += [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
        self.name = [row[key][0] for row in self.rows["/__properties"] if (key := "RecordingInfo:name") in row][-1]

    def column(self, entity, component, timeline="step"):
        """The times in order, and the component's list at each."""
        rows = sorted((row for row in self.rows[entity] if timeline in row), key=lambda row: row[timeline])
        return [row[timeline] for row in rows], [row[component] for row in rows]

    def numbers(self, entity):
        return np.array(self.column(entity, "Scalars:scalars")[1])

    def pictures(self, entity, kind="EncodedImage"):
        import cv2

        files = self.column(entity, f"{kind}:blob")[1]
        frames = np.stack([cv2.imdecode(each, cv2.IMREAD_UNCHANGED) for each in files])
        return frames[..., ::-1] if frames.ndim == 4 else frames

    def events(self):
        return [(step, text) for step, (text,) in zip(*self.column("/events", "TextLog:text"), strict=True)]


@pytest.fixture(scope="session")
def read_rrd():
    """The recordings of a file, by their names."""
    reading = pytest.importorskip("rerun.chunk")

    def read_rrd(path):
        reader = reading.RrdReader(path)
        return {(each := Saved(reader.stream(store=entry).to_chunks())).name: each for entry in reader.recordings()}

    return read_rrd
