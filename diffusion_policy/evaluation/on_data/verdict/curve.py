"""What the course of the held-out error during training does and does not mean."""

from pathlib import Path

import msgspec

from diffusion_policy.evaluation.on_data.data_result import Finding

METRICS_FILE = "metrics.jsonl"
RISEN, STILL_FALLING = 1.1, 0.9


class _Record(msgspec.Struct):
    step: int
    action_error: float | None = None


def curve_finding(run: Path | None) -> Finding:
    """`run` is the folder that the policy was trained in, if that is known."""
    try:
        records = msgspec.json.Decoder(_Record).decode_lines((run / METRICS_FILE).read_bytes()) if run else []
    except (OSError, msgspec.MsgspecError):
        records = []
    checks = [(each.action_error, each.step) for each in records if each.action_error is not None]
    if len(checks) < 2:
        cause = (
            "was measured only once in training" if checks else f"is in no readable {METRICS_FILE} beside this policy"
        )
        advice = "To see it, train with --checks 8." if records else "To see it, evaluate the run folder."
        return Finding("curve", "note", f"The held-out error {cause}, so its course is unknown.", advice)
    (least, step), (last, _) = min(checks), checks[-1]
    if last > RISEN * least:
        return Finding(
            "curve",
            "note",
            f"The held-out error rose during training, from {least:.3g} at update {step:,} to {last:.3g}. So the "
            "policy fits its own episodes ever more closely, but not new ones. That does not mean that it succeeds "
            "less often: a policy that commits to one good way lies farther from a recording of another than a "
            "hesitant one does.",
            "Do not stop early on this figure alone. Choose between a shorter run and this one by trials.",
        )
    if last < STILL_FALLING * checks[-2][0]:
        text = f"The held-out error was still falling at the end of training, from {checks[-2][0]:.3g} to {last:.3g}."
        return Finding("curve", "note", text, "Train for longer.")
    return Finding("curve", "good", f"The held-out error did not rise during training, and ended at {last:.3g}.")
