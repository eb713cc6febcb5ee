"""Showing datasets and trials in Rerun, with what a policy makes of them."""
