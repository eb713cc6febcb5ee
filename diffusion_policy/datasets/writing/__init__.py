"""Adding to a zarr, from a robot or from another dataset."""
