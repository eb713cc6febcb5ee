"""Offline evaluation: judging a policy on recorded episodes, without a simulator or a robot."""
