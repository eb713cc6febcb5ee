"""Slots kept in order of their keys, so that the one at any rank is found in logarithmic time.

This is a treap: a search tree that a fixed random height for each slot keeps balanced. Nodes know their subtree's size.
"""

import numpy as np

from diffusion_policy.replay.jit import compiled

AHEAD, BEHIND, SIZE, HEIGHT = range(4)
"""A node's fields. The first two are its children."""
NONE, TOP = -1, -2
"""Two nodes past the slots: the empty subtree, and the one whose first child is the root."""


class Ranking:
    """The largest key has rank 0. Among equal keys the larger id is ahead."""

    def __init__(self, capacity: int) -> None:
        self.keys, self._ids = np.zeros(capacity), np.zeros(capacity, np.int64)
        self._nodes = np.zeros((capacity + 2, 4), np.int32)
        self._nodes[:, [AHEAD, BEHIND]] = NONE
        self._nodes[:capacity, HEIGHT] = np.random.default_rng(0).integers(1, 2**31, capacity)

    def update(self, ids: np.ndarray, keys: np.ndarray) -> None:
        """Each id takes the slot `id % capacity`."""
        _update(self._nodes, self.keys, self._ids, ids, keys)

    def find(self, ranks: np.ndarray) -> np.ndarray:
        """The slots at `ranks`, which must be below the number of filled slots."""
        return _find(self._nodes, ranks)


@compiled
def _side(keys: np.ndarray, ids: np.ndarray, slot: int, node: int) -> int:
    """On which side of `node` the slot belongs."""
    return int(keys[slot] < keys[node] or (keys[slot] == keys[node] and ids[slot] < ids[node]))


@compiled
def _remove(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, slot: int) -> None:
    parent, side = TOP, AHEAD
    while nodes[parent, side] != slot:
        parent = nodes[parent, side]
        side = _side(keys, ids, slot, parent)
        nodes[parent, SIZE] -= 1
    # Zip its two subtrees together, the higher node first.
    ahead, behind = nodes[slot, AHEAD], nodes[slot, BEHIND]
    while ahead != NONE and behind != NONE:
        size = nodes[ahead, SIZE] + nodes[behind, SIZE]
        if nodes[ahead, HEIGHT] > nodes[behind, HEIGHT]:
            nodes[parent, side] = ahead
            parent, side, ahead = ahead, BEHIND, nodes[ahead, BEHIND]
        else:
            nodes[parent, side] = behind
            parent, side, behind = behind, AHEAD, nodes[behind, AHEAD]
        nodes[parent, SIZE] = size
    nodes[parent, side] = behind if ahead == NONE else ahead


@compiled
def _insert(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, slot: int) -> None:
    parent, side = TOP, AHEAD
    while nodes[nodes[parent, side], HEIGHT] > nodes[slot, HEIGHT]:
        parent = nodes[parent, side]
        side = _side(keys, ids, slot, parent)
        nodes[parent, SIZE] += 1
    displaced = nodes[parent, side]
    nodes[parent, side], nodes[slot, SIZE] = slot, nodes[displaced, SIZE] + 1
    # Unzip the displaced subtree into the slot's two. Counting first gives their sizes on the way down.
    node, count_ahead = displaced, 0
    while node != NONE:
        side = _side(keys, ids, slot, node)
        count_ahead += side * (nodes[nodes[node, AHEAD], SIZE] + 1)
        node = nodes[node, side]
    node, count_behind = displaced, nodes[displaced, SIZE] - count_ahead
    ahead, ahead_side, behind, behind_side = slot, AHEAD, slot, BEHIND
    while node != NONE:
        if _side(keys, ids, slot, node) == BEHIND:
            nodes[ahead, ahead_side], nodes[node, SIZE] = node, count_ahead
            count_ahead -= nodes[nodes[node, AHEAD], SIZE] + 1
            ahead, ahead_side, node = node, BEHIND, nodes[node, BEHIND]
        else:
            nodes[behind, behind_side], nodes[node, SIZE] = node, count_behind
            count_behind -= nodes[nodes[node, BEHIND], SIZE] + 1
            behind, behind_side, node = node, AHEAD, nodes[node, AHEAD]
    nodes[ahead, ahead_side] = nodes[behind, behind_side] = NONE


@compiled
def _update(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, new_ids: np.ndarray, new_keys: np.ndarray) -> None:
    for row in range(len(new_ids)):
        slot = new_ids[row] % len(keys)
        if nodes[slot, SIZE]:
            _remove(nodes, keys, ids, slot)
        keys[slot], ids[slot] = new_keys[row], new_ids[row]
        _insert(nodes, keys, ids, slot)


@compiled
def _find(nodes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    slots = np.empty(len(ranks), np.int64)
    for row in range(len(ranks)):
        node, rank = nodes[TOP, AHEAD], ranks[row]
        while True:
            ahead = nodes[nodes[node, AHEAD], SIZE]
            if rank == ahead:
                break
            if rank < ahead:
                node = nodes[node, AHEAD]
            else:
                node, rank = nodes[node, BEHIND], rank - ahead - 1
        slots[row] = node
    return slots
