"""Depth, points and words, before a network reads them."""
