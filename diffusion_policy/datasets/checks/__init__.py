"""Checks for faults in a dataset that would spoil training. `inspect` and `train` run the same ones."""
