"""The policy stays frozen and proposes chunks, and a small chooser learns to pick one."""
