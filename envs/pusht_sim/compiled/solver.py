"""Sequential impulses: from one substep's contacts to the block's next move.

Like pymunk, this stops after ten sweeps, converged or not. Unlike it, a sweep updates no velocities: each impulse is
found straight from the others, which gives the same numbers through a far shorter chain of dependent operations.
"""

from pusht_sim.compiled.jit import fused
from pusht_sim.compiled.layout import Record, Records
from pusht_sim.geometry import BLOCK_MASS, BLOCK_MOMENT, SUBSTEP_SECONDS

_SWEEPS = 10


@fused
def solve(block: Record, touches: Records, contacts: Records, count: int) -> None:
    # Each constant count gets code of its own, in which the loops are unrolled and the impulses stay in registers.
    if count == 1:
        _solve(block, touches, contacts, 1)
    elif count == 2:
        _solve(block, touches, contacts, 2)
    elif count == 3:
        _solve(block, touches, contacts, 3)
    elif count == 4:
        _solve(block, touches, contacts, 4)
    elif count == 5:
        _solve(block, touches, contacts, 5)
    elif count == 6:
        _solve(block, touches, contacts, 6)
    elif count == 7:
        _solve(block, touches, contacts, 7)
    else:
        _solve(block, touches, contacts, count)


@fused
def _solve(block: Record, touches: Records, contacts: Records, count: int) -> None:
    for index in range(count):
        contact = contacts[index]
        # From here on `impulse` is what the block receives, and `speed` and `escape` are the impulses that would
        # reach them were this the only contact. Damping has left the block no velocity of its own.
        contact.impulse -= contact.unapplied
        contact.speed *= contact.mass
        contact.escape *= contact.mass
        for offset in range(1, count):
            other = contacts[_around(index + count - offset, count)]
            linear = (contact.nx * other.nx + contact.ny * other.ny) * (1 / BLOCK_MASS)
            contact.coupling[offset] = (linear + contact.arm * other.arm * (1 / BLOCK_MOMENT)) * contact.mass

    for _ in range(_SWEEPS if count > 1 else 1):
        for place in range(count):
            # Backwards, so that walls come before pushers, as they more often than not do in pymunk.
            index = count - 1 - place
            contact = contacts[index]
            impulse, nudge = contact.speed, contact.escape
            for offset in range(1, count):  # The newest impulse comes last, so the rest need not wait for it.
                other = contacts[_around(index + count - offset, count)]
                impulse -= contact.coupling[offset] * other.impulse
                nudge -= contact.coupling[offset] * other.nudge
            contact.impulse = impulse if impulse > -contact.unapplied else -contact.unapplied
            contact.nudge = nudge if nudge > 0.0 else 0.0

    dx = dy = turn = 0.0
    for index in range(count):
        contact = contacts[index]
        total = contact.impulse + contact.nudge
        dx += total * (contact.nx * (SUBSTEP_SECONDS / BLOCK_MASS))
        dy += total * (contact.ny * (SUBSTEP_SECONDS / BLOCK_MASS))
        turn += total * (contact.arm * (SUBSTEP_SECONDS / BLOCK_MOMENT))
        if contact.end:
            touches[contact.touch].second = contact.impulse + contact.unapplied
        else:
            touches[contact.touch].first = contact.impulse + contact.unapplied
    block.dx, block.dy, block.turn = dx, dy, turn


@fused
def _around(index: int, count: int) -> int:
    return index if index < count else index - count
