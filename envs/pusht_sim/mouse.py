"""Demonstrating Push-T with the mouse, in a pygame window."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pusht_sim.drawing import draw, pygame
from pusht_sim.env import PushTEnv
from pusht_sim.geometry import CONTROL_HZ, PUSHER_RADIUS, SUCCESS_COVERAGE, WORLD_SIZE

TITLE = "Push-T"
PANEL_HEIGHT = 72
GRAB_DISTANCE = 2 * PUSHER_RADIUS
HELP = "Enter: keep as it is    R: retry    Space: pause    Q: quit"

Pilot = Callable[[NDArray, bool], NDArray]
"""A policy that plays until the person takes over. It takes a state, and whether it has just been given control."""
Command = Literal["keep", "retry", "pause", "quit"]
_KEYS: dict[int, Command] = {
    pygame.K_RETURN: "keep",
    pygame.K_KP_ENTER: "keep",
    pygame.K_r: "retry",
    pygame.K_SPACE: "pause",
    pygame.K_q: "quit",
    pygame.K_ESCAPE: "quit",
}
_INVISIBLE_DRIVERS = ("dummy", "offscreen", "evdev")


class NoDisplayError(RuntimeError):
    """No window can be shown."""


class _Window:
    def __init__(self) -> None:
        try:
            pygame.display.init()
            if (driver := pygame.display.get_driver()) in _INVISIBLE_DRIVERS:
                raise pygame.error(f"SDL offers only its {driver} driver")
            self._screen = pygame.display.set_mode((WORLD_SIZE, WORLD_SIZE + PANEL_HEIGHT))
        except pygame.error as error:
            pygame.display.quit()
            raise NoDisplayError(str(error)) from error
        pygame.font.init()
        self._font, self._clock = pygame.font.Font(None, 24), pygame.time.Clock()

    def show(self, picture: NDArray[np.uint8], progress: str, hint: str) -> None:
        """Draw, and then wait for the next control step."""
        pygame.display.set_caption(f"{TITLE}: {hint}")
        self._screen.fill((38, 42, 51))
        self._screen.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
        for row, (line, colour) in enumerate([(hint, "gold"), (progress, "white"), (HELP, "gray70")]):
            self._screen.blit(self._font.render(line, True, colour), (10, WORLD_SIZE + 6 + 22 * row))
        pygame.display.flip()
        self._clock.tick(CONTROL_HZ)

    def commands(self) -> list[Command]:
        keys = [event.key for event in pygame.event.get(pygame.KEYDOWN)]
        closed = any(event.type == pygame.QUIT for event in pygame.event.get(exclude=pygame.KEYDOWN))
        return [_KEYS[key] for key in keys if key in _KEYS] + [_KEYS[pygame.K_q]] * closed


def demonstrations(
    env: PushTEnv, seeds: Sequence[int], saved: int = 0, pilot: Pilot | None = None
) -> Iterator[tuple[NDArray, ...]]:
    """Yield each kept episode: its states (steps, 5), its actions (steps, 2), and whether each action was the person's.

    `saved` is how many episodes there already are, for the display. A `pilot` plays while no mouse button is down, and
    an episode that it finishes alone is not kept.
    """
    window = _Window()
    try:
        for seed in seeds:
            outcome: Command = "retry"
            while outcome == "retry":
                outcome, steps = _attempt(window, env, seed, saved + 1, pilot)
            if outcome == "quit":
                return
            if any(own for *_, own in steps):
                saved += 1
                yield tuple(map(np.stack, zip(*steps, strict=True)))
    finally:
        pygame.display.quit()


def _attempt(
    window: _Window, env: PushTEnv, seed: int, number: int, pilot: Pilot | None
) -> tuple[Command, list[tuple[NDArray, NDArray, bool]]]:
    state, info = env.reset(seed=seed)
    steps: list[tuple[NDArray, NDArray, bool]] = []
    paused = held = False
    while True:
        for command in window.commands():
            if command == "pause":
                paused, held = not paused, False
            elif command != "keep" or steps:
                return command, steps
        target = np.clip(np.array(pygame.mouse.get_pos(), float), 0, WORLD_SIZE)
        own = pilot is None or any(pygame.mouse.get_pressed())
        # Time stands still until the cursor is on the pusher, which would otherwise leap across the scene.
        held = own and (held or (not paused and math.dist(target, state[:2]) < GRAB_DISTANCE))
        if held or not (own or paused):
            if pilot and not own:
                target = pilot(state, not steps or steps[-1][2])
            steps.append((state, target, own))
            state, _, succeeded, _, info = env.step(target)
            if succeeded:
                return "keep", steps
        waiting = "Move the cursor onto the blue pusher" if own else "The policy plays. Hold a button to take over"
        hint = "Paused" if paused else "Recording" if held else waiting
        progress = f"Episode {number}    step {len(steps)}    covered {info['coverage']:.0%} of {SUCCESS_COVERAGE:.0%}"
        window.show(draw(state, info["goal_pose"], WORLD_SIZE), progress, hint)
