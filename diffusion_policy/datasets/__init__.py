"""Demonstrations on disk: readers, the writer, windows and statistics."""
