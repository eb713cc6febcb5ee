"""Observation encoders, each of which turns the histories of some features into a vector."""
