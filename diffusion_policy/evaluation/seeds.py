"""Three ranges of episode seeds that never overlap, so that no reported figure was tuned on its own episodes."""

RECORDING_SEEDS = range(0, 50_000)
"""Seeds for demonstrations and practice. The authors' 206 Push-T demonstrations start from seeds 0 to 205."""
SELECTION_SEEDS = range(50_000, 100_000)
"""Seeds for rollouts during training, and for comparing settings."""
REPORTING_SEEDS = range(100_000, 2**32)
"""Seeds for reported results."""
