"""The actors that suit a learner."""

from diffusion_policy.improve.choosing.actor import Actor
from diffusion_policy.improve.choosing.runner import Runner
from diffusion_policy.improve.imitating.actor import ImitatingActor
from diffusion_policy.improve.pool import Player
from diffusion_policy.improve.settings import Practice
from diffusion_policy.improve.teaching.actor import TeachingActor
from diffusion_policy.policy.choosing import ChoosingNetwork, Network
from diffusion_policy.tasks.task import Task

LOCAL_ACTORS = 4


def make_actors(
    network: Network, task: Task, settings: Practice, life: tuple[int, ...], index: int | None = None
) -> list[Player]:
    """Number `index` of those on Ray, or all of this process's.

    `life` sets a replacement, or an actor of a resumed run, apart from the one before it.
    """
    if isinstance(network, ChoosingNetwork):
        runner, count = Runner(network, task, settings), LOCAL_ACTORS if index is None else settings.actors
        return [Actor(runner, settings, each, count, life) for each in (range(count) if index is None else [index])]
    if settings.algo == "self":
        return [ImitatingActor(network, task, settings, index or 0, life)]

    def choosing_actors(teacher: Network, own: Practice) -> list[Player]:
        return make_actors(teacher, task, own, life, index)

    return [TeachingActor(network, task, settings, index or 0, life, choosing_actors)]
