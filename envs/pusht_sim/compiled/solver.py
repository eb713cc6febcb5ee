"""Sequential impulses: from one substep's contacts to the block's next move."""

from pusht_sim.compiled.jit import inlined
from pusht_sim.compiled.layout import Record, Records
from pusht_sim.geometry import BLOCK_MASS, BLOCK_MOMENT, SUBSTEP_SECONDS

_ITERATIONS = 10
# A sweep that changes the impulses by less than this would move the block by a billionth of a pixel.
_SETTLED = 1e-7

# Along x, along y, and of the angle.
Velocity = tuple[float, float, float]


@inlined
def solve(block: Record, touches: Records, contacts: Records, count: int) -> None:
    # Damping has taken all of the block's velocity, so only contacts that lasted give it a first guess. One that
    # was briefly interrupted keeps its impulse without applying it, and so can pull: pymunk does the same.
    velocity = drift = (0.0, 0.0, 0.0)
    for index in range(count):
        contact = contacts[index]
        velocity = _pushed(velocity, contact, contact.impulse if contact.warm else 0.0)

    for _ in range(_ITERATIONS if count > 1 else 1):  # A lone contact is solved exactly at once.
        change = 0.0
        for index in range(count):
            contact = contacts[index]
            impulse = _correction(velocity, contact, contact.speed, contact.impulse)
            nudge = _correction(drift, contact, contact.escape, contact.nudge)
            velocity, drift = _pushed(velocity, contact, impulse), _pushed(drift, contact, nudge)
            contact.impulse += impulse
            contact.nudge += nudge
            change += abs(impulse) + abs(nudge)
        if change < _SETTLED:
            break

    for index in range(count):
        contact = contacts[index]
        if contact.end:
            touches[contact.touch].second = contact.impulse
        else:
            touches[contact.touch].first = contact.impulse
    block.dx = (velocity[0] + drift[0]) * SUBSTEP_SECONDS
    block.dy = (velocity[1] + drift[1]) * SUBSTEP_SECONDS
    block.turn = (velocity[2] + drift[2]) * SUBSTEP_SECONDS


@inlined
def _correction(velocity: Velocity, contact: Record, wanted: float, applied: float) -> float:
    """The further impulse that gives the contact the `wanted` speed, without making the total negative."""
    speed = velocity[0] * contact.nx + velocity[1] * contact.ny + velocity[2] * contact.arm
    impulse = (wanted - speed) * contact.mass
    return impulse if impulse > -applied else -applied


@inlined
def _pushed(velocity: Velocity, contact: Record, impulse: float) -> Velocity:
    return (
        velocity[0] + impulse * (contact.nx * (1 / BLOCK_MASS)),
        velocity[1] + impulse * (contact.ny * (1 / BLOCK_MASS)),
        velocity[2] + impulse * (contact.arm * (1 / BLOCK_MOMENT)),
    )
