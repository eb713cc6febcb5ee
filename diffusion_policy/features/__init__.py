"""Transforms between raw values and what the networks see. Plain tensor operations, so that they export."""
