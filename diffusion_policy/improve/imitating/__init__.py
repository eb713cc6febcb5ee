"""The policy itself trains on its own successes, beside the demonstrations."""
