"""Encoders of the objects that a robot handles, which are found in the demonstrations without labels."""
