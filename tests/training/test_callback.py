import diffusion_policy


def test_the_callback_gets_all_the_metrics_once_and_cannot_change_them(train_default, blank_plots):
    lines, calls = {}, []

    def on_metrics(metrics):
        calls.extend((metrics["step"], name) for name in metrics.keys() - {"step", "elapsed_s"})
        lines.setdefault(metrics["step"], {}).update(metrics)
        metrics.clear()

    run = train_default(steps=4, checks=2, on_metrics=on_metrics)
    assert list(lines.values()) == run.metrics and len(calls) == len(set(calls))
    assert {(2, "action_error"), (4, "action_error"), (4, "loss")} <= set(calls)

    (run.out / "README.md").write_text("Mine")
    diffusion_policy.train(out=run.out, resume=True, progress=False, on_metrics=calls.remove)
    assert (run.out / "README.md").read_text() == "Mine"
