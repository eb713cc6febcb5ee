"""Score against training minutes: one whole run of `fast` for each budget and seed, judged in the reference simulator.

Finished runs in the folder are kept, so the script can be stopped and started again.
"""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

import diffusion_policy

LEROBOT = {"score": 0.955, "success_rate": 0.654}
"""As published for its diffusion_pusht, over 500 episodes."""


def measure(data: str, folder: Path, minutes: float, seed: int) -> dict:
    run = folder / f"{minutes:g}-minutes-seed-{seed}"
    result = run / "eval" / "eval.json"
    if not result.exists():
        policy = diffusion_policy.train(data, minutes=minutes, seed=seed, out=run, resume=True, progress=False).policy
        diffusion_policy.evaluate(policy, 500, out=result.parent, videos=0, progress=False)
    return json.loads(result.read_text())


def plot(results: dict[float, list[dict]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), [("score", "Score"), ("success_rate", "Success")], strict=True
    ):
        points = [(minutes, result[key]) for minutes, runs in results.items() for result in runs]
        axes.plot(list(results), [median(run[key] for run in runs) for runs in results.values()], label="fast, median")
        axes.scatter(*zip(*points, strict=True), s=16, label="one training seed, 500 episodes")
        axes.axhline(LEROBOT[key], color="grey", linestyle="--", label="LeRobot, as published (7 h on a GPU)")
        axes.set(title=title, xlabel="training minutes", xscale="log")
        axes.set_xticks(list(results), [f"{minutes:g}" for minutes in results])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="pusht-human")
    parser.add_argument("--out", type=Path, default=Path("runs/learning-curve"))
    parser.add_argument("--minutes", type=float, nargs="+", default=[0.5, 1, 3])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    results: dict[float, list[dict]] = {}
    print("| Minutes | Seed | Score | Success |\n|---|---|---|---|")
    for minutes in sorted(arguments.minutes):
        for seed in range(arguments.seeds):
            result = measure(arguments.data, arguments.out, minutes, seed)
            results.setdefault(minutes, []).append(result)
            score = "{:.3f} ({:.3f} to {:.3f})".format(result["score"], *result["score_interval"])
            success = "{:.1%} ({:.1%} to {:.1%})".format(result["success_rate"], *result["success_interval"])
            print(f"| {minutes:g} | {seed} | {score} | {success} |", flush=True)
    plot(results, arguments.out / "learning-curve.png")


if __name__ == "__main__":
    main()
