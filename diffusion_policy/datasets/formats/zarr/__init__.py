"""The replay-buffer zarr, our own format."""
