"""The objects that a robot handles: found in the demonstrations without labels, and then detected in any frame."""
