import json
import re
import shutil
from statistics import fmean

import av
import pytest
import torch

from diffusion_policy.cli.bench import job
from diffusion_policy.cli.bench.job import Job, read_files, write_files
from diffusion_policy.cli.bench.results import gather
from diffusion_policy.cli.bench.suites import SUITES, Plan
from diffusion_policy.errors import NonFiniteError
from diffusion_policy.evaluation.result import summarise, write_result
from diffusion_policy.evaluation.rollout import Episode

TINY = 'preset = "fast"\nsteps = 2\nchecks = 1\nbatch_size = 4\nset.denoiser.widths = [8, 16]\n'
TRAINED = b'{"updates": 1, "cpu": "a CPU"}'
TASKS = ["coffee-button", "handle-press"]


@pytest.fixture
def bench(command, two_demonstrations, monkeypatch, tmp_path, blank_plots):
    for task in TASKS:
        two_demonstrations(f"metaworld/{task}", monkeypatch).close()
    monkeypatch.setattr("diffusion_policy.tasks.metaworld.task.MetaWorldTask.max_steps", 8)
    (tmp_path / "tiny.toml").write_text(TINY)
    return lambda *words: command("bench", "metaworld", "--config", "tiny.toml", "--jobs", 1, "--out", "out", *words)


def test_a_bench_goes_on_after_a_failure_and_a_stop_and_mixes_nothing(bench, monkeypatch, tmp_path, files_in):
    out, words = tmp_path / "out", ["--tasks", *TASKS, "--episodes", 1]
    trained, train, evaluate = [], job.train, job.evaluate
    troubles = [NonFiniteError("The policy <b>diverged</b>."), KeyboardInterrupt()]

    def troubled(*arguments, **options):
        if troubles:
            raise troubles.pop(0)
        return evaluate(*arguments, **options)

    monkeypatch.setattr(job, "train", lambda data, **settings: trained.append(data) or train(data, **settings))
    monkeypatch.setattr(job, "evaluate", troubled)
    assert bench(*words).status == 130
    page = (out / "report.html").read_text()
    assert "Partial: 0 of 50" in page and "&lt;b&gt;diverged" in page and 'id="success"' not in page

    assert bench(*words).status == 0
    assert trained == [f"metaworld/{task}" for task in TASKS]
    content = json.loads((out / "bench.json").read_text())
    assert list(content["tasks"]) == TASKS and len(content["not_done"]) == 48 and not content["failures"]
    assert content["tasks"]["handle-press"]["updates"] == 2
    assert json.loads((out / "handle-press/eval/eval.json").read_text())["episodes"][0]["seed"] == 100_000
    with av.open(out / "handle-press/eval/videos/seed-100000.mp4") as video:
        assert next(video.decode()).to_ndarray(format="rgb24").std() > 20

    before = files_in(out)
    refused = bench("--episodes", 2)
    assert refused.status == 2 and "began with episodes 1" in refused.err
    assert bench(*words).status == 0 and files_in(out) == before

    # A bench that was killed while it filmed has that task's result, but neither its videos nor its report.
    shutil.rmtree(out / "handle-press/eval/videos")
    (out / "handle-press/eval/report.html").unlink()
    assert bench(*words).status == 0 and files_in(out).keys() == before.keys() and len(trained) == 2
    assert all(files_in(out)[name] == before[name] for name in ("bench.json", "report.html"))

    # What a node of a cluster does: it gets the task's files, and gives back only the evaluation that was missing.
    plan = Plan(**content["plan"])
    added = Job(plan, TASKS[0], None, (job.PLAIN, job.NUDGED)).run_elsewhere(read_files(out / TASKS[0]))
    assert {name.partition("/")[0] for name in added} == {job.NUDGED} and len(trained) == 2
    write_files(out / TASKS[0], added)
    assert bench("--tasks", TASKS[0], "--episodes", 1, "--nudged").status == 0
    page = (out / "report.html").read_text()
    links = re.findall(r'href="([^"]+html)"', page)
    assert "Partial: 2 of 50" in page and len(links) == 3 and all((out / link).is_file() for link in links)

    # Episodes of eight steps cannot succeed, so the start is kept. It is scored all the same, and reported apart.
    imitation = json.loads((out / "bench.json").read_text())["tasks"]
    assert bench("--tasks", TASKS[0], "--episodes", 1, "--practice", 0.001).status == 0
    content = json.loads((out / "bench.json").read_text())
    assert content["tasks"] == imitation and list(content["practice"]) == TASKS[:1] and len(trained) == 2
    assert content["practice"][TASKS[0]]["simulator_steps"] == 8 * 8
    assert f"{TASKS[0]}/practice/eval/report.html" in (out / "report.html").read_text().partition("After practice")[2]
    assert "began with practice_minutes" in bench("--episodes", 1, "--practice", 1).err


def test_each_change_to_the_room_is_scored_under_its_own_name(bench, monkeypatch, tmp_path):
    successes = {None: 4, "camera": 2, "camera-far": 0, "clutter": 3, "table": 4, "light": 3, "all": 1}

    def evaluate(policy, episodes, out, env_kwargs, **options):
        out.mkdir()
        write_result(summarise([Episode(n, 0, n < successes[env_kwargs.get("changed")], 1) for n in range(4)], {}), out)
        (out / "report.html").touch()

    monkeypatch.setattr(job, "evaluate", evaluate)
    monkeypatch.setattr(job, "read_trained", lambda folder: write_files(folder, {job.TRAINED_FILE: TRAINED}) or True)
    assert bench("--tasks", *TASKS, "--episodes", 4).status == 0
    assert 'id="changed"' not in (tmp_path / "out/report.html").read_text()
    done = bench("--tasks", *TASKS, "--episodes", 4, "--changed")
    assert done.status == 0 and re.search(r"camera +50.0% .* -50.0 points", done.out)
    mean = json.loads((tmp_path / "out/bench.json").read_text())["means"]["all"]
    counted = {None: mean["ours"], **mean["changed"]}
    assert {change: rate["successes"] / len(TASKS) for change, rate in counted.items()} == successes
    links = re.findall(r'href="([^"]+html)"', (tmp_path / "out/report.html").read_text())
    assert len(links) == 14 and all((tmp_path / "out" / link).is_file() for link in links)


def test_a_bench_trains_on_its_device_and_stays_there(bench, monkeypatch, tmp_path):
    devices = []

    def train(data, device, **settings):
        devices.append(device)
        raise NonFiniteError("The policy diverged.")

    monkeypatch.setattr(job, "train", train)
    monkeypatch.setattr(
        "diffusion_policy.cli.bench.run.pick_device", lambda name: torch.device("cuda" if name == "auto" else name)
    )
    words = ["--tasks", TASKS[0]]
    bench(*words)
    assert "began with device cuda" in bench(*words, "--device", "cpu").err
    shutil.rmtree(tmp_path / "out")
    bench(*words, "--device", "cpu")
    bench(*words)
    assert devices == ["cuda", "cpu", "cpu"]


def test_a_mean_stands_only_beside_figures_for_the_same_tasks(tmp_path):
    suite = SUITES["metaworld"]
    successes = dict.fromkeys(suite.groups["hard"], 2) | {"sweep": 1, "hammer": 4, "door-open": 4}
    for task, count in successes.items():
        write_files(tmp_path / task, {job.TRAINED_FILE: TRAINED})
        for name in [job.PLAIN, job.NUDGED][: 1 + (task in ("sweep", "hammer"))]:
            (tmp_path / task / name).mkdir()
            write_result(summarise([Episode(n, 0, n < count, 1) for n in range(4)], {}), tmp_path / task / name)
    means = gather(Plan(suite="metaworld", minutes=2, threads=1, episodes=4), tmp_path, {}).means
    assert means["hard"].published == {"Diffusion Policy": 0.09, "DP3": 0.317}
    assert means["medium"].published == {"Diffusion Policy": (18 + 15) / 200, "DP3": (96 + 76) / 200}
    assert means["all"].published == means["easy"].published == {} and "very-hard" not in means
    assert (means["all"].tasks_done, means["all"].tasks_in_group, means["all"].ours.success_rate) == (9, 50, 21 / 36)
    assert means["medium"].nudged.success_rate == 5 / 8 and means["all"].nudged is None


def test_the_published_figures_add_up():
    suite = SUITES["metaworld"]
    for given in (system.success_percent for system in suite.published):
        for tier in ("medium", "hard", "very-hard"):
            assert fmean(given[task] for task in suite.groups[tier]) == pytest.approx(given[tier], abs=0.1)
        assert fmean(given[suite.labels(task)[0]] for task in suite.tasks) == pytest.approx(given["all"], abs=0.1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["metaword"], "Use one of metaworld"),
        (["metaworld", "--tasks", "tunning"], "Try tuning"),
        (["metaworld", "--first-seed", 0], "first_seed"),
        (["metaworld", "--jobs", 1000], "less than their budget"),
        (["metaworld", "--data", "file.hdf5"], "Leave out --data"),
        (["metaworld", "--device", "gpu"], "no device 'gpu'"),
        (["metaworld", "--device", "cuda", "--address", "127.0.0.1:1"], "runs a bench on CPUs"),
        (["robomimic"], "Give it with --data"),
    ],
)
def test_mistakes_leave_nothing_behind(command, tmp_path, words, message):
    done = command("bench", *words)
    assert done.status == 2 and message in done.err and not list(tmp_path.iterdir())


def test_one_policy_gets_a_figure_for_each_task_and_the_tiers_count_alike(tmp_path):
    suite, plan = SUITES["metaworld-mt50"], Plan(suite="metaworld-mt50", minutes=1, threads=1, episodes=2)
    seeds = range(100_000, 100_000 + plan.episodes_a_run)
    for name, solved in [(job.PLAIN, suite.groups["easy"]), (job.REWORDED, suite.groups["not-easy"])]:
        (tmp_path / "all" / name).mkdir(parents=True)
        episodes = [Episode(seed, 0.0, suite.tasks[seed % 50] in solved, 1) for seed in seeds]
        write_result(summarise(episodes, {}), tmp_path / "all" / name)
    (tmp_path / "all" / job.TRAINED_FILE).write_text('{"updates": 1, "cpu": "any"}')
    bench = gather(plan, tmp_path, {})
    tiers = bench.means["mean of the tiers"]
    assert (tiers.ours.success_rate, tiers.reworded.success_rate, bench.means["all"].ours.success_rate) == (
        0.25,
        0.75,
        0.56,
    )
    assert bench.tasks["reach"].ours.successes == 2 and tiers.published["Evo-1"] == 0.806
