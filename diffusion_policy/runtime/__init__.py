"""Running a policy. NumPy only, so that it works where torch is not installed."""
