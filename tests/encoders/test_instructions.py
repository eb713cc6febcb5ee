"""One policy for several tasks."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import EpisodeWriter, PolicyServer, UserError, open_data
from diffusion_policy.runtime import instructions, wire
from diffusion_policy.runtime.instructions import opposed, spliced_from
from diffusion_policy.tasks.metaworld.names import INSTRUCTIONS, REWORDINGS
from diffusion_policy.training.split import BatchOrder

LEFT, RIGHT = "go to the red block", "go to the blue block"
FAR = "fold the cube"
"""Its cosine with the nearer of those is 0.5."""
START = {"place": np.zeros((50, 2, 2), np.float32)}


@pytest.fixture(scope="module")
def two_tasks():
    """From the middle, to a block on the left or to one on the right. Only the instruction says which."""
    generator, episodes = np.random.default_rng(0), []
    for text, side, count in [(LEFT, -1, 16), (RIGHT, 1, 4)]:
        for _ in range(count):
            path = np.linspace(generator.normal(0, 0.1, 2), [side, 1], 21, dtype=np.float32)
            episodes.append({"place": path[:-1], "action": np.diff(path, axis=0), "task": np.full(20, text)})
    return episodes


@pytest.fixture(scope="module")
def told_settings(sentence_model):
    small = {"mlp.width": 32, "mlp.blocks": 1, "condition.width": 32, "instruction.model": sentence_model}
    return {"batch_size": 64, "set": small, "motion": False, "progress": False, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def told_run(write_demos, two_tasks, told_settings, tmp_path_factory):
    data = write_demos(two_tasks)
    return diffusion_policy.train(data, out=tmp_path_factory.mktemp("run"), steps=200, **told_settings), data


def share_going_right(policy, **told):
    return (policy.predict(START | told, seed=0)[..., 0].sum(1) > 0).mean()


def told_in(path):
    with open_data(path) as source:
        told = source.instructions()
        return [told.distinct[number] for number in told.numbers]


def test_it_does_what_it_is_told_and_needs_no_model_for_what_it_knows(told_run, monkeypatch):
    monkeypatch.setattr(instructions, "embed_sentences", None)
    policy = diffusion_policy.load(told_run[0].out, device="cpu")
    assert policy.spec.instructions == (LEFT, RIGHT)
    assert share_going_right(policy, task=LEFT) == 0 and share_going_right(policy, prompt=" Go to the BLUE block.") == 1
    assert share_going_right(policy, task=[LEFT] * 40 + [RIGHT] * 10) == 0.2
    assert policy.controller(0).act({"place": [0, 0], "task": RIGHT})[0] > 0


def test_a_rewording_is_followed_and_a_far_one_is_warned_of_once(told_run, caplog):
    policy = diffusion_policy.load(told_run[0].out, device="cpu")
    assert share_going_right(policy, task="go for the red block") < 0.1
    assert share_going_right(policy, task="head to the blue block") > 0.9
    assert "far from" not in caplog.text
    for _ in range(2):
        share_going_right(policy, task=FAR)
    assert caplog.text.count("far from every task") == 1 and f"{LEFT!r}, {RIGHT!r}" in caplog.text


@pytest.mark.parametrize(
    ("told", "message"),
    [
        ({}, "no 'task'"),
        ({"task": " "}, "is empty"),
        ({"task": "a" * 10_000}, "10,000 char"),
        ({"task": 1}, "one text"),
        ({"task": "fold laundry fold laundry"}, "unlike every task"),
        ({"task": "go to the 红 block"}, "cannot read"),
    ],
)
def test_a_bad_instruction_is_refused_with_the_known_ones(told_run, told, message):
    with pytest.raises(UserError, match=f"{message}.*{RIGHT}"):
        told_run[0].policy.controller(0).act({"place": [0, 0], **told})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("lock the door", "unlock the door"),
        ("plug it in", "keep un-plugging it"),
        ("assemble the toy", "disassemble the toy"),
        ("pick the locked box", "pick the unlocked box"),
        ("open the drawer", "don't open the drawer"),
        ("opening the drawer", "shut the drawer"),
        ("turn the faucet on", "turn the faucet off"),
        ("turn it clockwise", "turn it counter-clockwise"),
        ("take the left cup", "take the right cup"),
    ],
)
def test_opposites_are_noticed_either_way_round(one, other):
    assert opposed(one, other) and opposed(other, one)


def test_no_meta_world_rewording_is_taken_for_the_opposite_of_its_task():
    assert [task for task in INSTRUCTIONS if opposed(INSTRUCTIONS[task], REWORDINGS[task])] == []


def test_the_opposite_of_the_nearest_task_is_refused_unless_that_is_known_too(monkeypatch):
    angles = {"lock the door": 0, "unlock the door": 0.1, "lock the front door": 0.1, "unlock it": 0.3, "wave": -0.2}
    angles["unlock my door"] = 0.1

    def embedded(texts, *_):
        return np.array([[np.cos(angles[text]), np.sin(angles[text])] for text in texts])

    def knowing(*known):
        return instructions.Instructions(known, embedded(known), "model")

    monkeypatch.setattr(instructions, "embed_sentences", embedded)
    monkeypatch.setattr(instructions, "can_read", lambda *_: True)
    assert knowing("lock the door", "wave").warning("lock the front door") is None
    with pytest.raises(UserError, match="opposite of 'lock the door'"):
        knowing("lock the door", "wave").embed(np.array(["unlock the door"]))
    assert "say 'unlock it'" in knowing("lock the door", "unlock it").warning("unlock my door")


KITCHEN = ("put the red cube in the box", "put the blue ball on the plate", "open the drawer", "close the door")


@pytest.fixture
def kitchen(monkeypatch):
    """Its sentence model counts words, so a text is like any that shares most of them."""

    def embedded(texts, *_):
        counts = np.array(
            [np.bincount([zlib.crc32(word.encode()) % 999 for word in text.split()], None, 999) for text in texts]
        )
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)

    monkeypatch.setattr(instructions, "embed_sentences", embedded)
    monkeypatch.setattr(instructions, "can_read", lambda *_: True)
    return instructions.Instructions(KITCHEN, embedded(KITCHEN), "model")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Put the red cube on the plate.", (0, 1)),
        ("please put a blue ball in the box", (1, 0)),
        ("put the blue cube in the box", (1, 0)),
        ("put the red ball in the box", (0, 1)),
        ("put the red cube in the drawer", (0, 2)),
        ("close the drawer", (3, 2)),
        ("open the drawer, and then close the door", (2, 3)),
    ],
)
def test_an_instruction_that_joins_parts_of_known_ones_is_refused(kitchen, text, parts):
    with pytest.raises(UserError, match="joins parts of {!r}, {!r}".format(*(KITCHEN[each] for each in parts))):
        kitchen.embed(np.array([text]))


def test_a_reworded_mixture_is_warned_of_and_a_plain_rewording_is_not(kitchen):
    warning = kitchen.warning("place the red cube on the plate")
    assert KITCHEN[0] in warning and KITCHEN[1] in warning and "does not combine" in warning
    for text in ("place the red cube in the box", "put the cube in the box", "please open the drawer"):
        assert kitchen.warning(text) is None


def test_no_meta_world_rewording_is_taken_for_a_splice():
    known = list(INSTRUCTIONS.values())
    assert [text for text in REWORDINGS.values() if spliced_from(text, known)] == []


OPEN, CLOSE = "打开抽屉", "关闭抽屉"


@pytest.fixture(scope="module")
def unreadable_data(write_demos, two_tasks):
    """The sentence model knows none of these characters, so it gives both instructions one embedding."""
    return write_demos([each | {"task": np.where(each["task"] == LEFT, OPEN, CLOSE)} for each in two_tasks])


def test_instructions_that_the_model_cannot_read_are_distinct_tasks(unreadable_data, told_settings, tmp_path):
    policy = diffusion_policy.train(unreadable_data, out=tmp_path, steps=200, **told_settings).policy
    assert (share_going_right(policy, task=OPEN), share_going_right(policy, task=CLOSE)) == (0, 1)
    with pytest.raises(UserError, match="cannot read"):
        share_going_right(policy, task="开启抽屉")


def test_a_new_wording_is_refused_where_the_model_reads_two_tasks_as_one(
    write_demos, two_tasks, told_settings, tmp_path
):
    data = write_demos(
        [each | {"task": np.where(each["task"] == LEFT, LEFT, "go to the réd block")} for each in two_tasks]
    )
    policy = diffusion_policy.train(data, out=tmp_path, steps=1, **told_settings).policy
    with pytest.raises(UserError, match="réd block' as one"):
        share_going_right(policy, task="go for the red block")


def test_a_stored_policy_refuses_the_tasks_that_it_confuses_until_it_is_fine_tuned(
    unreadable_data, told_settings, tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("diffusion_policy.training.pretrained.SEPARATION", 0)
        stored = diffusion_policy.train(unreadable_data, out=tmp_path / "a", steps=1, **told_settings).out
    with pytest.raises(UserError, match=f"cannot tell '{OPEN}', '{CLOSE}' apart.*--init"):
        share_going_right(diffusion_policy.load(stored), task=CLOSE)
    settings = {"init": stored, "progress": False, "device": "cpu", "threads": 1, "batch_size": 64}
    tuned = diffusion_policy.train(
        unreadable_data, out=tmp_path / "b", steps=250, learning_rate=4e-3, **settings
    ).policy
    assert share_going_right(tuned, task=OPEN) < 0.1 and share_going_right(tuned, task=CLOSE) > 0.9


def test_a_model_that_is_missing_or_another_is_refused(told_run, sentence_model, monkeypatch, tmp_path):
    import safetensors.torch

    monkeypatch.setenv(instructions.MODEL_VARIABLE, str(tmp_path / "other"))
    with pytest.raises(UserError, match="Cannot load the sentence model"):
        share_going_right(told_run[0].policy, task="red cube")
    file = shutil.copytree(sentence_model, tmp_path / "other") / "model.safetensors"
    weights = {key: value.flip(0) for key, value in safetensors.torch.load(file.read_bytes()).items()}
    file.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    with pytest.raises(UserError, match="not the sentence model"):
        share_going_right(told_run[0].policy, task="red cube")


def test_onnx_and_the_server_take_words_and_openpis_prompt(told_run, tmp_path, caplog):
    from websockets.sync.client import connect

    policy, told = told_run[0].policy, START | {"task": [LEFT, "head to the blue block"] * 25}
    diffusion_policy.export(policy, tmp_path)
    with PolicyServer(tmp_path, port=0) as server, diffusion_policy.load(server.url) as remote:
        assert remote.predict(told, seed=range(50)) == pytest.approx(policy.predict(told, seed=range(50)), abs=1e-5)
        with connect(server.url, proxy=None) as client:
            assert b"sentences" not in client.recv()  # The model's folder is the owner's business.
            replies = []
            for prompt in (RIGHT, FAR, ""):
                client.send(wire.pack({"place": np.zeros(2), "prompt": prompt}))
                replies.append(client.recv())
    known, far = map(wire.unpack, replies[:2])
    assert known.keys() == {"actions"} and wire.as_numbers("", known["actions"])[:, 0].sum() > 0
    assert LEFT in far["warning"] and "is empty" in replies[2]


def test_errors_are_given_for_each_task_and_show_a_wrong_instruction(told_run, command):
    run, data = told_run
    assert run.metrics[-1]["action_error_by_task"].keys() == {LEFT, RIGHT}
    own = diffusion_policy.evaluate_on_data(run.policy, data, progress=False)
    assert own.held_out and own.errors_by_task.keys() == {LEFT, RIGHT}
    assert repr(LEFT) in command("eval", run.out, "--data", data, "--instruction", LEFT, "--out", "wrong").out
    assert json.loads(Path("wrong/eval.json").read_text())["action_error"] > 2 * own.action_error


def test_each_task_fills_an_equal_share_of_the_batches():
    tasks = np.repeat([0, 1, 2], [900, 90, 9])
    order = BatchOrder(len(tasks), 111, seed=0, groups=tasks)
    drawn = np.concatenate([order(step) for step in range(9)])
    assert np.bincount(tasks[drawn]).tolist() == [333] * 3 and len(set(drawn)) == 333 + 90 + 9


def test_joined_datasets_get_a_text_each_and_fine_tuning_adds_one(write_demos, two_tasks, told_settings, tmp_path):
    plain = [{key: each[key] for key in ("place", "action")} for each in two_tasks]
    data = [write_demos(plain[:4]), write_demos(plain[-4:], task=RIGHT)]
    with pytest.raises(UserError, match="1 --instructions for 2"):
        diffusion_policy.train(data, instructions=[LEFT], steps=1, out=tmp_path / "a", **told_settings)
    first = diffusion_policy.train(data, instructions=[LEFT, RIGHT], steps=3, out=tmp_path / "a", **told_settings)
    settings = {"steps": 1, "learning_rate": 1e-9, "progress": False, "device": "cpu", "out": tmp_path / "b"}
    second = diffusion_policy.train(data[0], init=first.out, instructions=["go to the green block"], **settings)
    assert second.policy.spec.instructions == (LEFT, RIGHT, "go to the green block")
    before, after = (run.policy.predict(START | {"task": RIGHT}, seed=0) for run in (first, second))
    assert after == pytest.approx(before, abs=1e-5)


def test_one_task_gives_no_instruction_and_a_blank_one_among_several_is_named(write_demos, two_tasks, train_tiny):
    assert not train_tiny(write_demos(two_tasks[:4])).policy.spec.instructions
    with pytest.raises(UserError, match=r"is empty\. Add --skip-episodes 20"):
        train_tiny(write_demos([*two_tasks, two_tasks[0] | {"task": np.full(20, "")}]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("version", "dtype"), [(2, str), (3, str), (2, "S40"), (3, "U30")])
def test_zarr_text_is_read_however_it_was_stored(tmp_path, version, dtype):
    zarr, texts = pytest.importorskip("zarr"), [LEFT, LEFT, RIGHT]
    root = zarr.open_group(tmp_path / "demos.zarr", mode="w", zarr_format=version)
    root["data/action"], root["meta/episode_ends"] = np.ones((3, 2)), np.array([2, 3])
    root.create_array("data/language_instruction", shape=(3,), chunks=(2,), dtype=dtype)[:] = texts
    assert told_in(tmp_path / "demos.zarr") == texts


def test_text_survives_recording_and_hdf5_and_convert(command):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    texts = ["<b>öffne</b>", "a longer one, for a second episode"]
    with h5py.File("demos.hdf5", "w") as file:
        for number, text in enumerate(texts):
            file[f"data/demo_{number}/actions"], file[f"data/demo_{number}/obs/task"] = np.ones((1, 2)), [text]
            with EpisodeWriter("robot.zarr") as writer:
                writer.add({"action": [1, 2], "task": text})
                writer.end_episode()
    assert command("convert", "demos.hdf5", "copy.zarr").status == 0
    assert told_in("copy.zarr") == told_in("robot.zarr") == zarr.open("robot.zarr/data/task")[:].tolist() == texts
    assert json.loads(command("inspect", "copy.zarr", "--json").out)["tasks"] == dict.fromkeys(texts, 1)


def test_a_real_lerobot_dataset_tells_its_tasks(test_data):
    folder = test_data / "samples/lerobot_v21_g1_head"
    assert set(told_in(folder)) == {json.loads(line)["task"] for line in (folder / "meta/tasks.jsonl").open()}


def test_instructions_that_would_go_unused_are_refused(write_demos, two_tasks, train_tiny):
    data = [write_demos(two_tasks[:2]), write_demos(two_tasks[-2:])]
    with pytest.raises(UserError, match="would go unused"):
        train_tiny(data, instructions=[LEFT, RIGHT], observe=["place"])


def test_data_without_words_is_measured_under_a_given_instruction(told_run, write_demos, two_tasks):
    data = write_demos([{"place": each["place"] + 0.01, "action": 1.01 * each["action"]} for each in two_tasks[-3:]])
    errors = [
        diffusion_policy.evaluate_on_data(told_run[0].policy, data, instruction=text, skip_episodes=0, progress=False)
        for text in (RIGHT, LEFT)
    ]
    assert errors[0].action_error < errors[1].action_error / 2


def test_the_viewers_plans_follow_the_datasets_instruction_or_the_one_that_is_given(told_run, read_rrd, tmp_path):
    (run, data), first_steps = told_run, []
    for name, instruction in [("own.rrd", None), ("other.rrd", "go to the blue block")]:
        diffusion_policy.view(data, policy=run.policy, episodes=0, instruction=instruction, save=tmp_path / name)
        (saved,) = read_rrd(tmp_path / name).values()
        first_steps.append(saved.numbers("/joints/0/plan")[:3].sum())
    assert first_steps[0] < 0 < first_steps[1]
