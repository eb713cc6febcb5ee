"""Watching a running policy: whether its observations are fresh, and like those of the demonstrations."""
