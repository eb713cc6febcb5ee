"""A reader for each dataset format."""
