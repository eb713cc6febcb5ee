"""Three ranges of episode seeds that never overlap, so that no reported figure was tuned on its own episodes."""

RECORDING_SEEDS = range(0, 50_000)
"""Demonstrations and practice. The authors' 206 start at 0 to 205."""
SELECTION_SEEDS = range(50_000, 100_000)
"""Rollouts during training, and comparing settings."""
REPORTING_SEEDS = range(100_000, 2**32)
"""The benchmark."""
