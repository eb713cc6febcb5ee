"""Rollouts, their statistics and their videos."""
