"""From the ratios to findings, each with what to do next."""

from collections.abc import Iterator
from pathlib import Path

from diffusion_policy.evaluation.on_data.data_result import Finding
from diffusion_policy.evaluation.on_data.ratios import FEWEST_EPISODES
from diffusion_policy.evaluation.on_data.verdict.curve import curve_finding
from diffusion_policy.evaluation.on_data.verdict.evidence import Evidence

NO_GAIN = 0.95
"""Of the baseline's error."""
EXACT = 0.005
"""Of a part's deviation: an error that no baseline can be asked to exceed."""
FAR_WORSE = 2.0
"""Than repeating the last action."""
MATTERS, LEANS = 1.05, 1.25
"""How much the error has to rise without a camera, and without the earlier steps."""
FORESEES = 0.8
"""Of the baseline's error at the turns."""
GAP, WIDE_GAP = 1.25, 1.5
"""Of the error on unseen episodes, over that on training episodes."""


def judge(evidence: Evidence, run: Path | None) -> tuple[str, list[Finding]]:
    """The verdict in a sentence, and its findings."""
    baselines = [_against_baseline(evidence, name) for name in evidence.moving]
    cameras = [_camera(evidence, name) for name in evidence.errors.shuffled]
    findings = [
        *_doubts(evidence),
        *baselines,
        _against_repeating(evidence, evidence.main),
        *cameras,
        _copying(evidence, sees=any(each.status == "good" for each in cameras)),
        _more_data(evidence, learned=baselines[0].status != "problem"),
        curve_finding(run),
    ]
    if problems := sum(each.status == "problem" for each in findings):
        return f"{problems} problem{'s' * (problems > 1)} to look into before you run this policy.", findings
    if findings[0].status != "good":
        return "No problem found, but this data does not show that the policy has learned the task.", findings
    return "No problem found. Only trials can tell how often it succeeds: begin slowly, with a stop at hand.", findings


def _doubts(evidence: Evidence) -> Iterator[Finding]:
    replay = evidence.replay
    if not replay.records_episodes:
        text = (
            "The policy does not record which episodes it was trained on. If these are among them, the figures "
            "flatter it."
        )
        yield Finding("evidence", "unsure", text, "Evaluate its run folder, or give --data only new episodes.")
    elif not replay.held_out:
        text = "The policy was trained on all of these episodes, so the figures flatter it."
        yield Finding("evidence", "unsure", text, "Give --data new episodes, or train with --holdout 0.1.")
    elif replay.only_ends:
        text = "Only the ends of training episodes are unseen, so the figures say nothing of a new start."
        yield Finding(
            "evidence", "unsure", text, f"Record {FEWEST_EPISODES} or more new episodes, and evaluate on them."
        )
    if (count := evidence.episodes) < FEWEST_EPISODES:
        share, advice = (FEWEST_EPISODES + 1) / len(replay.marks), "Evaluate on more episodes"
        if len(set(replay.episode_of[replay.judged])) > count:
            advice = "Raise --windows"
        elif len(replay.seen) and share <= 0.3:
            advice = f"Evaluate on new episodes, or train with --holdout {share:.2g}"
        text = (
            f"The windows come from only {count} episode{'s' * (count > 1)}: too few for intervals, so what "
            "follows is rough."
        )
        yield Finding("evidence", "unsure", text, f"{advice}. Intervals need {FEWEST_EPISODES} episodes.")


def _against_baseline(evidence: Evidence, name: str) -> Finding:
    errors, part, topic = evidence.errors, evidence.parts[name], f"baseline: {name}"
    ratio, given = part.over_baseline, "state" if errors.frozen is None else "state and motion"
    baseline = f"a linear fit from the same {given}" if evidence.replay.vectors else "the usual action"
    text = (
        f"{name.capitalize()}: the error is {ratio} that of the baseline, {baseline}, which knows no more "
        "than the policy."
    )
    if ratio.below(1) and ratio.value < NO_GAIN:
        return Finding(topic, "good", f"{text} The policy beats it.")
    if part.error < EXACT * evidence.deviations[name]:
        return Finding(topic, "good", f"{text} Both are next to exact.")
    if ratio.value >= NO_GAIN and evidence.ratio(errors.fair, errors.baseline, name).below(NO_GAIN):
        text += " The policy's own draws differ enough to explain that: either several ways are right, or it is unsure."
        return Finding(
            topic,
            "unsure",
            text,
            "Look in actions.png whether each chunk is a sensible motion. If not, train for longer.",
        )
    if ratio.value < NO_GAIN or not (ratio.above(NO_GAIN) or name == evidence.main):
        return Finding(
            topic, "unsure", f"{text} These episodes cannot tell the two apart.", "Evaluate on more episodes."
        )
    worst = evidence.replay.names[max(part.entries, key=(errors.policy - errors.baseline).mean(0).__getitem__)]
    text += f" The policy is {'worse' if ratio.above(1) else 'no better'}"
    text += f", most of all in {worst}." if len(part.entries) > 1 else "."
    if name == "gripper":
        return Finding(
            topic,
            "problem",
            text,
            "Look in actions.png whether it closes and opens on time. If not, train for longer, or add a camera "
            "that sees the fingers.",
        )
    return Finding(
        topic, "problem", text, "Train for longer, and run inspect for episodes that disagree with the rest."
    )


def _against_repeating(evidence: Evidence, name: str) -> Finding:
    part, replay = evidence.parts[name], evidence.replay
    ratio = part.over_repeat
    text = f"{name.capitalize()}: the error is {ratio} that of repeating the last action."
    if ratio.below(1):
        return Finding("repeating", "good", text)
    if part.repeat_error < part.baseline_error:
        targets = any(replay.roles[entry] == "position" for entry in part.entries)
        cause = "joints trail their targets" if targets else "the state does not give it away"
        text += f" Repeating knows more than the policy, which is not told its last action: {cause}."
    if ratio.value < FAR_WORSE or not ratio.above(1) or part.error < EXACT * evidence.deviations[name]:
        return Finding("repeating", "note", f"{text} A policy need not beat it to succeed.")
    return Finding(
        "repeating",
        "problem",
        f"{text} A gap this large means that chunks begin far from where the demonstrator was heading, so the "
        "robot may jerk.",
        "Train for longer, and look in actions.png where the chunks begin.",
    )


def _camera(evidence: Evidence, name: str) -> Finding:
    ratio, topic = evidence.ratio(evidence.errors.shuffled[name], evidence.errors.policy), f"camera: {name}"
    text = f"with another moment's frames, the error is {ratio} as large."
    if ratio.above(1) and ratio.value > MATTERS:
        return Finding(topic, "good", f"It uses {name}: {text}")
    if ratio.value > MATTERS:
        return Finding(topic, "unsure", f"It may use {name}: {text}", "Evaluate on more episodes.")
    others = [evidence.ratio(each, evidence.errors.policy).value for each in evidence.errors.shuffled.values()]
    if max(others) > MATTERS:
        advice = "If it shows what the other cameras do not, train for longer. If not, leave it out of --observe."
        return Finding(topic, "note", f"It gains nothing from {name}: {text}", advice)
    return Finding(
        topic,
        "problem",
        f"It gains nothing from {name}: {text} Unless a vector locates the objects, it moves the same way "
        "wherever they are.",
        "Check with inspect --out that the camera shows them. Record with the objects in more places, and "
        "train for longer.",
    )


def _copying(evidence: Evidence, *, sees: bool) -> Finding:
    errors = evidence.errors
    if errors.frozen is None:
        return Finding("copying", "good", "It does not copy its own motion: it acts on the latest step alone.")
    leaning = evidence.ratio(errors.frozen, errors.policy, evidence.main)
    text = f"with its motion hidden, the error is {leaning} as large"
    if leaning.value < LEANS:
        return Finding("copying", "good", f"It depends little on its own motion: {text}.")
    turns = evidence.at_turns()
    text += f", and where the motion changes most, it is {turns} the baseline's."
    if turns.value < FORESEES:
        return Finding("copying", "good", f"It uses its own motion, and does more than copy it: {text}")
    advice = "Train with --obs-horizon 1, which hides the motion, and compare the two by trials, not by this error."
    if sees:
        return Finding(
            "copying", "unsure", f"It leans on its own motion: {text} It may be slow to start or to turn.", advice
        )
    text = f"It only copies its own motion: {text} That looks good on recordings, but a robot at rest may never start."
    return Finding("copying", "problem", text, advice)


def _more_data(evidence: Evidence, *, learned: bool) -> Finding:
    topic, gap = "demonstrations", evidence.over_seen()
    if gap is None:
        text = "Whether more demonstrations would help shows only beside both training and unseen episodes."
        return Finding(topic, "note", text, "Evaluate on the training data, with some of it held out.")
    text = f"the error on unseen windows is {gap} that on training windows."
    if gap.value > GAP and gap.above(1):
        advice = "Record more, with the objects and the start in new places, and train on all of them."
        return Finding(topic, "note", f"More demonstrations should help: {text}", advice)
    if gap.value > GAP or not gap.below(WIDE_GAP):
        return Finding(topic, "unsure", f"More demonstrations may help: {text}", "Evaluate on more episodes.")
    advice = (
        "Train for longer first."
        if not learned
        else "If trials fail, train for longer, or record just the situations that fail."
    )
    return Finding(topic, "note", f"More demonstrations of the same kind would help little for now: {text}", advice)
