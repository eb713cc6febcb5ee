"""Importing this registers the policy type `dp` with LeRobot, which finds the other modules by their names."""

from lerobot_policy_dp.configuration_dp import DPConfig

__all__ = ["DPConfig"]
