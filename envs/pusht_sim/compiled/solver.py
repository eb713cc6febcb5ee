"""Sequential impulses: from one substep's contacts to the block's next move.

Like pymunk, this stops after ten sweeps, converged or not. Unlike it, a sweep updates no velocities: each impulse is
found straight from the others, which gives the same numbers through a far shorter chain of dependent operations.
"""

from typing import Any

import numpy as np

from pusht_sim.compiled.jit import fused
from pusht_sim.compiled.layout import Record, Records
from pusht_sim.geometry import BLOCK_MASS, BLOCK_MOMENT, SUBSTEP_SECONDS

_SWEEPS = 10


@fused
def solve(block: Record, touches: Records, contacts: Records, count: int) -> None:
    # With a constant count the loops unroll and the impulses stay in registers. A lone contact needs one sweep.
    if count == 1:
        _solve(block, touches, contacts, np.int64(1), np.int64(1))
    elif count == 2:
        _solve(block, touches, contacts, np.int64(2), np.int64(_SWEEPS))
    elif count == 3:
        _solve(block, touches, contacts, np.int64(3), np.int64(_SWEEPS))
    elif count == 4:
        _solve(block, touches, contacts, np.int64(4), np.int64(_SWEEPS))
    else:
        _solve(block, touches, contacts, count, np.int64(_SWEEPS))


@fused
def _solve(block: Record, touches: Records, contacts: Records, count: Any, sweeps: Any) -> None:
    for index in range(count):
        contact = contacts[index]
        # From here on `impulse` is what the block receives, and `speed` and `escape` are the impulses that would
        # reach them were this the only contact. Damping has left the block no velocity of its own.
        contact.impulse -= contact.unapplied
        contact.speed *= contact.mass
        contact.escape *= contact.mass
        for offset in range(1, count):
            other = contacts[_around(index + offset, count)]
            linear = (contact.nx * other.nx + contact.ny * other.ny) * (1 / BLOCK_MASS)
            contact.coupling[offset] = (linear + contact.arm * other.arm * (1 / BLOCK_MOMENT)) * contact.mass

    for _ in range(sweeps):
        for index in range(count):
            contact = contacts[index]
            impulse, nudge = contact.speed, contact.escape
            for offset in range(1, count):  # The newest impulse comes last, so the rest need not wait for it.
                other = contacts[_around(index + offset, count)]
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
