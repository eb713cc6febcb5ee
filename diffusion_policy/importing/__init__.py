"""Policies that LeRobot trained, as checkpoints of ours."""
