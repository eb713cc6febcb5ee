"""Presets, the imitation loop, and the run folder that it fills."""
