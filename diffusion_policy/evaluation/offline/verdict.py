"""Turning an offline evaluation's measurements into a verdict and its findings, each with what to do next."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from diffusion_policy.evaluation.offline.paths import camera_delays, measure_coverage, measure_reaction
from diffusion_policy.evaluation.offline.probes import Errors
from diffusion_policy.evaluation.offline.replay import Replay
from diffusion_policy.evaluation.offline.result import Finding, PartErrors
from diffusion_policy.evaluation.statistics import FEWEST_EPISODES, MARGIN, Ratio, paired_ratio, unpaired_ratio

NEGLIGIBLE = 1e-3
"""A constant added to both errors of a ratio, in standard deviations of the action, so that tiny errors are equal."""
TURNS = 0.25
"""The fraction of windows that count as turns of the motion: those in which the linear baseline's error is largest."""
WINDOWS_PER_SCENE = 32
"""The reaction test uses one episode per this many evaluated windows, since the two need about as many predictions."""
METRICS_FILE = "metrics.jsonl"
RISEN, STILL_FALLING = 1.1, 0.9
NO_GAIN = 0.95
"""A policy beats the baseline only with less than this fraction of the baseline's error."""
EXACT = 0.005
"""An error below this fraction of the recorded actions' standard deviation is good, whatever the baseline's error."""
FAR_WORSE = 2.0
"""An error this many times that of repeating the last action is a problem."""
MATTERS, LEANS = 1.05, 1.25
"""The factors by which the error must rise to show that the policy uses an input: `MATTERS` when a camera's frames are
shuffled, and `LEANS` when the earlier observations are hidden."""
FORESEES = 0.8
"""A policy does more than copy its own motion if its error at the turns is below this fraction of the baseline's."""
REACTS, REACTS_FULLY = 0.65, 0.8
"""The thresholds on the gain of `measure_reaction` for a partial and a full reaction to the objects' positions."""
WIDE_GAP = 0.1
"""Demonstrations count as sparse if the mean distance to the nearest one exceeds this fraction of the path's extent."""
FEW_DEMONSTRATIONS = 10
"""With fewer demonstrations than this, more are always advised, since so few may lie close together by chance."""


class Evidence:
    """The measurements that a verdict rests on."""

    def __init__(self, replay: Replay, errors: Errors) -> None:
        self.replay, self.errors, self._entries = replay, errors, replay.parts()
        deviations = replay.actions[np.concatenate([replay.judged, replay.seen])].std(0, dtype=float)
        self.deviations = {name: float(deviations[own].mean()) for name, own in self._entries.items()}
        """The recorded actions' mean standard deviation in each part (joints, gripper), used only to judge errors."""
        self.moving = [name for name, each in self.deviations.items() if each] or list(self._entries)
        self.main = self.moving[0]
        """The part that the verdict is mainly about: the joints, unless only a gripper moves."""
        self.parts = {name: self._part(name) for name in self._entries}
        self.episodes = len(np.unique(errors.episodes))
        self.reaction = measure_reaction(replay, max(2, len(errors.now) // WINDOWS_PER_SCENE))
        self.coverage, self.camera_delays = measure_coverage(replay), camera_delays(replay)

    def _part(self, name: str) -> PartErrors:
        errors, own = self.errors, self._entries[name]
        policy, baseline, repeat = (each[:, own].mean(1) for each in (errors.policy, errors.baseline, errors.repeat))
        return PartErrors(
            entries=own,
            error=float(policy.mean()),
            interval=paired_ratio(policy + 1e-30, np.ones(len(policy)), errors.episodes).interval,
            baseline_error=float(baseline.mean()),
            repeat_error=float(repeat.mean()),
            over_baseline=self.ratio(errors.policy, errors.baseline, name),
            over_repeat=self.ratio(errors.policy, errors.repeat, name),
        )

    def ratio(self, top: np.ndarray, bottom: np.ndarray, part: str | None = None) -> Ratio:
        """Return mean `top` over mean `bottom`, both errors (windows, action size), in `part` or the whole action."""
        return paired_ratio(self._scaled(top, part), self._scaled(bottom, part), self.errors.episodes)

    def at_turns(self) -> Ratio:
        """Return the policy's error over the linear baseline's, in the windows where the baseline errs most."""
        policy, baseline = self._scaled(self.errors.policy, self.main), self._scaled(self.errors.baseline, self.main)
        turns = baseline >= np.quantile(baseline, 1 - TURNS)
        return paired_ratio(policy[turns], baseline[turns], self.errors.episodes[turns])

    def over_seen(self) -> Ratio | None:
        """The ratio of the held-out error to the error on training windows. None if there are no such windows."""
        errors = self.errors
        if not len(errors.seen):
            return None
        return unpaired_ratio(
            self._scaled(errors.policy), errors.episodes, self._scaled(errors.seen), errors.seen_episodes
        )

    def _scaled(self, errors: np.ndarray, part: str | None = None) -> np.ndarray:
        """Average `errors` to (windows,), dividing each part by its standard deviation, since their units differ."""
        names = [part] if part else self.moving
        scaled = [errors[:, self._entries[name]].mean(1) / (self.deviations[name] or 1) for name in names]
        return np.mean(scaled, axis=0) + NEGLIGIBLE


def judge(evidence: Evidence, run: Path | None) -> tuple[str, list[Finding]]:
    """Return the verdict in a sentence, and the findings behind it."""
    cameras = [_camera(evidence, name) for name in evidence.errors.shuffled]
    findings = [
        *_evidence_limits(evidence),
        *(_against_baseline(evidence, name) for name in evidence.moving),
        _reaction(evidence),
        _against_repeating(evidence, evidence.main),
        *cameras,
        *(_late_camera(evidence, name, steps) for name, steps in evidence.camera_delays.items()),
        _copying(evidence, sees=any(each.status == "good" for each in cameras)),
        _more_data(evidence),
        curve_finding(run),
    ]
    return _verdict(findings), findings


def _verdict(findings: list[Finding]) -> str:
    if problems := sum(each.status == "problem" for each in findings):
        return f"{problems} problem{'s' * (problems > 1)} to look into before you run this policy."
    unsure = [each.topic for each in findings if each.status == "unsure"]
    if parts := [topic.removeprefix("baseline: ") for topic in unsure if topic.startswith("baseline: ")]:
        return f"In doubt: the policy does not clearly beat a linear baseline in the {' and the '.join(parts)}."
    if "evidence" in unsure:
        return "In doubt: without unseen episodes, this data does not show that the policy has learned the task."
    if "objects" in unsure:
        return "In doubt: the policy reacts to where the objects are, but less than the demonstrator did."
    untested = any((each.topic, each.status) == ("objects", "note") for each in findings)
    return (
        f"No problem found{', but this data cannot tell whether it reacts to the objects' * untested}. Only trials can "
        "tell how often it succeeds: begin slowly, with a stop at hand."
    )


def _evidence_limits(evidence: Evidence) -> Iterator[Finding]:
    replay = evidence.replay
    advice = "Record two more episodes, and add them to --data. Nothing has to be trained again."
    if not replay.records_episodes:
        text = (
            "The policy does not record which episodes it was trained on. If these are among them, the figures "
            "flatter it."
        )
        yield Finding("evidence", "unsure", text, "Evaluate its run folder, or give --data only new episodes.")
    elif not replay.held_out:
        text = "The policy was trained on all of these episodes, so the figures flatter it."
        yield Finding("evidence", "unsure", text, advice)
    elif replay.only_ends:
        text = "Only the ends of training episodes are unseen, so the figures say nothing of a new start."
        yield Finding("evidence", "unsure", text, advice)
    if (count := evidence.episodes) < FEWEST_EPISODES:
        text = (
            f"The windows come from {count} episode{'s' * (count > 1)}. Intervals need {FEWEST_EPISODES}, so here a "
            f"ratio has to clear its limit by {MARGIN - 1:.0%} instead."
        )
        more = len(set(replay.episode_of[replay.judged])) > count
        yield Finding("evidence", "note", text, "Raise --windows." * more)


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
        advice = "Look in actions.png whether each chunk is a sensible motion. If not, train for longer."
        return Finding(topic, "unsure", text, advice)
    if ratio.value < NO_GAIN or not (ratio.above(NO_GAIN) or name == evidence.main):
        text += " These episodes cannot tell the two apart."
        return Finding(topic, "unsure", text, "Evaluate on more episodes.")
    worst = evidence.replay.names[max(part.entries, key=(errors.policy - errors.baseline).mean(0).__getitem__)]
    text += f" The policy is {'worse' if ratio.above(1) else 'no better'}"
    text += f", most of all in {worst}." if len(part.entries) > 1 else "."
    advice = "Train for longer, and run inspect for episodes that disagree with the rest."
    if name == "gripper":
        advice = (
            "Look in actions.png whether it closes and opens on time. If not, train for longer, or add a camera "
            "that sees the fingers."
        )
    return Finding(topic, "problem", text, advice)


def _reaction(evidence: Evidence) -> Finding:
    if (reaction := evidence.reaction) is None:
        text = (
            "This data cannot tell whether it reacts to where the objects are. That takes three episodes of a task "
            "that begin in about one pose and then head for different places."
        )
        return Finding("objects", "note", text, "In trials, move the objects and watch whether the robot follows.")
    text = (
        f"shown the scenes of {reaction.episodes} {'unseen' if reaction.unseen else 'recorded'} "
        f"episode{'s' * (reaction.episodes > 1)}, it turns towards them {max(reaction.gain, 0):.0%} as far as the "
        "demonstrator did."
    )
    if reaction.gain >= REACTS_FULLY:
        return Finding("objects", "good", f"It reacts to where the objects are: {text}")
    advice = "Observe a camera that shows them, or their places."
    if evidence.replay.spec.sensors:
        advice = (
            "Check in the run's hands.png that the objects are found, and with inspect --out that each episode's "
            "frames show its own motion. Then train for longer, or on more demonstrations."
        )
    if reaction.gain >= REACTS:
        return Finding("objects", "unsure", f"It reacts only in part to where the objects are: {text}", advice)
    text = f"It reacts too little to where the objects are: {text} So it will miss those that lie far from the middle."
    return Finding("objects", "problem", text, advice)


def _late_camera(evidence: Evidence, name: str, steps: int) -> Finding:
    hz = evidence.replay.spec.control_hz
    text = (
        f"The recorded frames of {name} trail the robot's state by about {steps} steps"
        f"{f' ({steps / hz:.2f} s)' if hz else ''}. The policy has learned to expect that, and a camera that is "
        "quicker when it runs will mislead it."
    )
    advice = "Record again with frames and states of the same moment, or run it with a camera that is just as late."
    return Finding(f"delay: {name}", "problem", text, advice)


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
    text += (
        " A gap this large means that chunks begin far from where the demonstrator was heading, so the robot may jerk."
    )
    return Finding("repeating", "problem", text, "Train for longer, and look in actions.png where the chunks begin.")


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
    """Check whether the policy only continues its own motion. `sees` says whether it is known to use a camera."""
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
        text = f"It leans on its own motion: {text} It may be slow to start or to turn."
        return Finding("copying", "unsure", text, advice)
    text = f"It only copies its own motion: {text} That looks good on recordings, but a robot at rest may never start."
    return Finding("copying", "problem", text, advice)


def _more_data(evidence: Evidence) -> Finding:
    """Advise whether to record more demonstrations, from how densely they cover the task.

    The gap between held-out and training error is reported but not used, since longer training always widens it.
    """
    topic, coverage, gap = "demonstrations", evidence.coverage, evidence.over_seen()
    fit = f" The error on unseen windows is {gap} that on training windows, which need not cost success." if gap else ""
    if coverage is None:
        text = "Whether more demonstrations would help shows only in the arm's paths in the training episodes."
        advice = "" if evidence.replay.trained.any() else "Add the training data to --data."
        return Finding(topic, "note", text + fit, advice)
    text = (
        f"of {coverage.episodes} that it learned from, each goes to places about {coverage.gap:.0%} of the robot's "
        f"path away from the nearest other's.{fit}"
    )
    if coverage.gap > WIDE_GAP or coverage.episodes < FEW_DEMONSTRATIONS:
        advice = "Record more, with the objects in the places between, and train on all of them."
        return Finding(topic, "note", f"More demonstrations should help: {text}", advice)
    advice = "If trials fail, record the situations that fail, and any places that no demonstration goes to."
    return Finding(topic, "note", f"The demonstrations lie close together: {text}", advice)


class _Record(msgspec.Struct):
    step: int
    action_error: float | None = None


def curve_finding(run: Path | None) -> Finding:
    """Interpret how the held-out error changed during training. `run` is the run folder, or None if it is unknown."""
    try:
        records = msgspec.json.Decoder(_Record).decode_lines((run / METRICS_FILE).read_bytes()) if run else []
    except (OSError, msgspec.MsgspecError):
        records = []
    checks = [(each.action_error, each.step) for each in records if each.action_error is not None]
    if len(checks) < 2:
        missing = f"is in no readable {METRICS_FILE} beside this policy"
        cause = "was measured only once in training" if checks else missing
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
