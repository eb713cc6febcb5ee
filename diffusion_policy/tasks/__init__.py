"""Simulated environments, named datasets and bundled policies. Each family of tasks has one module or folder."""
