"""The torch policy and its checkpoints."""
