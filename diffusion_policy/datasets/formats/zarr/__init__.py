"""The replay-buffer zarr, which is the format that this package writes."""
