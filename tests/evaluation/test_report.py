"""`report.html` in a real browser."""

import shutil

import av
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from diffusion_policy import evaluate
from diffusion_policy.tasks.pusht.simulators import PLAN_COLOUR

NAME = "<script>alert(1)<"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def visit(browser, report):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", trouble.append)
    page.on(
        "request", lambda request: request.url.startswith(("data:", report.as_uri())) or trouble.append(request.url)
    )
    page.goto(report.as_uri())
    return page, trouble


def test_the_report_stands_alone_plays_its_videos_and_keeps_names_as_text(
    browser, image_run, tmp_path, monkeypatch, short_episodes
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_run.out, f"{NAME}/script>")
    result = evaluate(f"{NAME}/script>", 6, out="scores")
    page, trouble = visit(browser, (result.out / "report.html").rename(tmp_path / "moved.html"))

    assert page.inner_text("h1") == f"{NAME}/script>" and page.locator("script").count() == 0
    assert page.inner_text("#score") == f"{result.score:.3f}"
    assert "LeRobot" in page.inner_text("#published")
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth > 400)") == [True] * 3
    assert page.locator("video").count() == 4
    for video in page.locator("video").all():
        video.scroll_into_view_if_needed()
        played = (
            "video => video.play().then(() => new Promise(done => video.ontimeupdate = () => done(video.videoWidth)))"
        )
        assert video.evaluate(played) == 512
    assert trouble == []


@pytest.mark.parametrize("change", [{"seed": 50_000}, {"sim": "fast"}, {"env_kwargs": {"goal_pose": [200, 200, 0]}}])
def test_published_figures_appear_only_under_their_protocol(image_run, tmp_path, short_episodes, change):
    evaluate(image_run.policy, 1, out=tmp_path, videos=0, **change)
    page = (tmp_path / "report.html").read_text()
    assert "LeRobot" not in page and 'id="curves"' in page


def test_the_videos_are_of_the_best_and_the_worst_and_show_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusion_policy.tasks.pusht.task.PushT.max_steps", 60)
    result = evaluate("pusht-state", 12, seed=50_000, out=tmp_path, videos=3, batch_size=5)
    ranked = sorted(result.episodes, key=lambda episode: (-episode.score, episode.length))
    assert [path.name for path in result.videos] == [f"seed-{ranked[rank].seed}.mp4" for rank in (0, 1, -1)]
    with av.open(str(result.videos[0])) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    planned = [(np.abs(frame - np.array(PLAN_COLOUR)).max(-1) < 50).sum() for frame in frames]
    assert planned[0] > planned[7] > 20 and planned[-1] == 0
