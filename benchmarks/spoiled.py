"""How many of 10 spoiled demonstrations, hidden among 50, `inspect` puts in its 10 lowest ranks.

    python benchmarks/spoiled.py FOLDER [--tuning]

FOLDER holds the real datasets, as DIFFUSION_POLICY_TEST_DATA does. The scripted ones need the `arms` extra. A dataset
of fewer than 50 episodes has a fifth of them spoiled. The others are left as recorded, with whatever faults they have.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from diffusion_policy import open_data
from diffusion_policy.datasets.checks.idle import profiled_action
from diffusion_policy.datasets.checks.ranking import CameraSummary, EpisodeRanking, rank_episodes
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.spec import Feature, Spec

TUNING = {
    "Square": "{}/robomimic_square_ph.hdf5",
    "Push-T": "{}/pusht_cchi_v7_replay.zarr.zip",
    "CR5": "{}/samples/lerobot_v21_cr5_wrist",
    "pick-place": "metaworld-mt50/pick-place",
    "G1": "{}/samples/lerobot_v21_g1_head",
    "stick-pull": "metaworld-mt50/stick-pull",
}
OTHERS = {
    "ALOHA": "aloha/transfer-cube",
    "basketball": "metaworld-mt50/basketball",
    "door-lock": "metaworld-mt50/door-lock",
    "soccer": "metaworld-mt50/soccer",
}
EPISODES = 50


@dataclass(frozen=True)
class Episode:
    actions: np.ndarray
    states: np.ndarray
    rows: np.ndarray
    """Of the dataset, for the frames."""
    lens: Callable[[np.ndarray], np.ndarray] = np.asarray

    def at(self, steps: np.ndarray) -> "Episode":
        return replace(self, actions=self.actions[steps], states=self.states[steps], rows=self.rows[steps])


class Spoiler:
    """Each public method is one way to spoil an episode, by an amount that is drawn from a range."""

    def __init__(self, data: "Data", random: np.random.Generator) -> None:
        self.data, self.random = data, random

    def idle_start(self, episode: Episode) -> Episode:
        return self._wait(episode, 0)

    def pause(self, episode: Episode) -> Episode:
        return self._wait(episode, self._share(episode, 0.2, 0.8))

    def shaking(self, episode: Episode) -> Episode:
        """The command shakes by 5 to 15% of its deviation, or three times that if it is a velocity."""
        size = self.random.uniform(0.05, 0.15) * self.data.spread * np.where(self.data.velocity, 3, 1) * self.data.arm
        return replace(episode, actions=episode.actions + size * self.random.normal(size=episode.actions.shape))

    def jerks(self, episode: Episode) -> Episode:
        """Three commands are off by 1 to 2 deviations, or twice that if they are velocities."""
        actions = episode.actions.copy()
        size = self.random.uniform(1, 2) * self.data.spread * np.where(self.data.velocity, 2, 1) * self.data.arm
        for step in self.random.integers(3, len(actions) - 3, 3):
            actions[step] += size * self.random.choice([-1, 1], len(size))
        return replace(episode, actions=actions)

    def lag(self, episode: Episode) -> Episode:
        steps = np.arange(len(episode.rows)) + self.random.choice([-1, 1]) * self.random.integers(2, 6)
        return replace(episode, actions=episode.actions[steps.clip(0, len(steps) - 1)])

    def cut_short(self, episode: Episode) -> Episode:
        return episode.at(np.arange(self._share(episode, 0.4, 0.65)))

    def detour(self, episode: Episode) -> Episode:
        """Goes back over 20 to 35% of its way and forward again, with commands to match."""
        turn, back = self._share(episode, 0.5, 0.8), self._share(episode, 0.2, 0.35)
        spoiled = episode.at(np.r_[:turn, turn : turn - back : -1, turn - back : len(episode.rows)])
        spoiled.actions[turn : turn + back, self.data.velocity] *= -1
        return spoiled

    def moved_camera(self, episode: Episode) -> Episode:
        """By 3 to 8% of the picture, and up to 3 degrees."""
        angle, share, turn = self.random.uniform([0, 0.03, -3], [2 * np.pi, 0.08, 3])

        def lens(frame: np.ndarray) -> np.ndarray:
            height, width = frame.shape[:2]
            warp = cv2.getRotationMatrix2D((width / 2, height / 2), turn, 1)
            warp[:, 2] += share * width * np.array([np.cos(angle), np.sin(angle)])
            return cv2.warpAffine(frame, warp, (width, height), borderMode=cv2.BORDER_REPLICATE)

        return replace(episode, lens=lens)

    def dropped_steps(self, episode: Episode) -> Episode:
        start = self._share(episode, 0.2, 0.6)
        return episode.at(np.r_[:start, start + self._share(episode, 0.1, 0.2) : len(episode.rows)])

    def stuck_sensor(self, episode: Episode) -> Episode:
        start, states = self._share(episode, 0.2, 0.6), episode.states.copy()
        states[start : start + self._share(episode, 0.15, 0.3)] = states[start]
        return replace(episode, states=states)

    def wrong_joint(self, episode: Episode) -> Episode:
        """One of the busier entries of the command is mirrored about its mean."""
        spread, actions = self.data.spread * self.data.arm, episode.actions.copy()
        entry = self.random.choice(np.flatnonzero(spread >= np.median(spread[spread > 0])))
        actions[:, entry] = 2 * actions[:, entry].mean() - actions[:, entry]
        return replace(episode, actions=actions)

    def backwards(self, episode: Episode) -> Episode:
        spoiled = episode.at(np.arange(len(episode.rows))[::-1])
        spoiled.actions[:, self.data.velocity] *= -1
        return spoiled

    def _share(self, episode: Episode, least: float, most: float) -> int:
        return round(self.random.uniform(least, most) * len(episode.rows))

    def _wait(self, episode: Episode, step: int) -> Episode:
        """For 15 to 35% of the episode's length, with a little noise on the sensors."""
        steps = self._share(episode, 0.15, 0.35)
        spoiled, wait = episode.at(np.r_[:step, [step] * steps, step : len(episode.rows)]), slice(step, step + steps)
        spoiled.actions[wait, self.data.velocity] = 0
        spoiled.states[wait] += 0.002 * episode.states.std(0) * self.random.normal(size=spoiled.states[wait].shape)
        return spoiled


TUNED_KINDS = ("idle_start", "pause", "shaking", "jerks", "lag", "cut_short", "detour", "moved_camera")
OTHER_KINDS = ("dropped_steps", "stuck_sensor", "wrong_joint", "backwards")


class Data:
    def __init__(self, source: EpisodeSource) -> None:
        layout = chosen_layout(source, [], [], images=True)
        views = layout.observations.items()
        vectors = {name: view.read(source) for name, view in views if view.feature.kind == "vector"}
        actions, states = layout.action.read(source), np.hstack(list(vectors.values()))
        self.action, self.sizes = layout.action.feature, {name: each.shape[1] for name, each in vectors.items()}
        roles = np.array(profiled_action(actions, vectors, source.episode_ends, self.action).roles)
        self.arm = (roles != "gripper") & [len(np.unique(each)) > 2 for each in actions.T]
        self.velocity, self.spread = self.arm & ("position" not in roles), actions.std(0)
        self.episodes = [
            Episode(actions, states, np.arange(source.steps)).at(np.arange(*span))
            for span in episode_spans(source.episode_ends)
        ]
        self.camera = next((name for name, view in views if view.feature.kind == "image"), "")
        self.frame = cache(lambda row: source.read(self.camera, row, row + 1)[0])

    def rank(self, episodes: list[Episode]) -> EpisodeRanking:
        actions, states, rows = (
            np.concatenate([getattr(each, key) for each in episodes]) for key in ("actions", "states", "rows")
        )
        ends = np.cumsum([len(each.rows) for each in episodes])
        parts = np.split(states.astype(np.float32), np.cumsum(list(self.sizes.values()))[:-1], axis=1)
        camera = CameraSummary(
            lambda row: episodes[np.searchsorted(ends, row, side="right")].lens(self.frame(int(rows[row])))
        )
        cameras = {self.camera: camera} if self.camera else {}
        actions, vectors = actions.astype(np.float32), dict(zip(self.sizes, parts, strict=True))
        observed = {name: Feature("vector", (size,)) for name, size in self.sizes.items()}
        spec = fit_profile(Spec(observations=observed, action=self.action), vectors, actions, episode_spans(ends))
        return rank_episodes(actions, vectors, ends, spec, cameras=cameras)

    def trial(self, seed: int, kinds: tuple[str, ...]) -> tuple[EpisodeRanking, dict[int, str]]:
        """The ranking, and how each spoiled episode was spoiled."""
        random = np.random.default_rng(seed)
        episodes = [self.episodes[pick] for pick in random.permutation(len(self.episodes))[:EPISODES]]
        order = random.permutation([kind for kind in kinds if self.camera or kind != "moved_camera"]).tolist()
        places = random.permutation(len(episodes))[: len(episodes) // 5].tolist()
        spoiled = {place: order[number % len(order)] for number, place in enumerate(places)}
        for place, kind in spoiled.items():
            episodes[place] = getattr(Spoiler(self, random), kind)(episodes[place])
        return self.rank(episodes), spoiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tuning", action="store_true", help="only the datasets, spoilings and seeds to tune on")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = np.arange(options.seeds) + (0 if options.tuning else 100_000)
    kinds = TUNED_KINDS if options.tuning else TUNED_KINDS + OTHER_KINDS
    print(
        "| Dataset | Found, of 10 | Worst seed | Skipped, of the spoiled | Of the others | Missed |\n"
        + "|---" * 6
        + "|"
    )
    for name, path in (TUNING if options.tuning else TUNING | OTHERS).items():
        with open_data(path.format(options.folder)) as source:
            data, found, skipped, by_kind = Data(source), [], defaultdict(list), defaultdict(list)
            for seed in seeds:
                ranking, spoiled = data.trial(seed, kinds)
                lowest = {each.place for each in ranking.episodes[: len(spoiled)]}
                found.append(10 * len(lowest & spoiled.keys()) / len(spoiled))
                for each in ranking.episodes:
                    skipped[each.place in spoiled].append(each.suspect)
                for place, kind in spoiled.items():
                    by_kind[kind].append(place not in lowest)
        missed = ", ".join(f"{kind} {sum(each)}/{len(each)}" for kind, each in sorted(by_kind.items()) if any(each))
        shares = f"{np.mean(skipped[True]):.0%} | {np.mean(skipped[False]):.1%}"
        print(f"| {name} | {np.mean(found):.1f} | {min(found):.1f} | {shares} | {missed} |", flush=True)


if __name__ == "__main__":
    main()
