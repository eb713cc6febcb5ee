"""Looking at recorded data, and judging a policy by it."""
