"""Which demonstrations stand out from the rest, and for what."""
