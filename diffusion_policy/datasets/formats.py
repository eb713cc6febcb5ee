"""Choosing the reader for a path."""

import os
from pathlib import Path

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.zarr_source import ZarrSource


def open_source(path: str | os.PathLike[str]) -> EpisodeSource:
    """Open a dataset for reading. Close it afterwards, or use it in a `with` block."""
    return ZarrSource(Path(path).expanduser())
