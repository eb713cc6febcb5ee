"""Practice for several agents."""
