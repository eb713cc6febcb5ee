"""LeRobot datasets on the Hugging Face Hub, named as `owner/name`."""

import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from diffusion_policy.errors import DataError, require

log = logging.getLogger(__name__)

_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".zarr", ".zip", ".hdf5", ".h5", ".hdf", ".parquet", ".json", ".npz", ".npy", ".pkl", ".tar", ".gz")
_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")
"""The revisions to try, in order. Like LeRobot, prefer a version tag: main may have moved on or be half converted."""


def is_hub_id(text: str) -> bool:
    """Whether `text` is `owner/name` with no sign of being a path: a mistyped path should not reach the network."""
    if not _ID.fullmatch(text) or text.lower().endswith(_FILE_SUFFIXES):
        return False
    return not os.path.lexists(text.partition("/")[0])


def download_dataset(dataset_id: str) -> Path:
    """The dataset's folder in the Hub's cache, brought up to date if the Hub can be reached."""
    require("pyarrow.parquet", "lerobot")  # Report a missing package before the download, not after.
    log.info("Downloading %s from the Hugging Face Hub. Files already in its cache are reused.", dataset_id)
    download = partial(require("huggingface_hub", "lerobot").snapshot_download, dataset_id, repo_type="dataset")
    try:
        # Fetch meta/info.json first, so that gigabytes are not downloaded from a dataset in another format.
        revision, folder, offline = _newest(partial(download, allow_patterns=["meta/info.json"]))
        if (folder / "meta/info.json").is_file():
            log.info("Using %s of %s%s.", revision, dataset_id, ", as last downloaded" * offline)
            patterns = ["meta/*", "data/*", "videos/*"]
            return Path(download(revision=revision, allow_patterns=patterns, local_files_only=offline))
    except Exception as error:  # The classes depend on the release, and on the HTTP library beneath it.
        raise DataError(
            f"{dataset_id} is not a path here, and cannot be fetched from the Hugging Face Hub: {cause_of(error)}."
        ) from error
    raise DataError(
        f"{dataset_id} on the Hugging Face Hub has no meta/info.json, so it is not a LeRobot dataset of version 2 "
        "or 3. Download it by hand and pass its path."
    )


def _newest(download: Callable[..., str]) -> tuple[str, Path, bool]:
    """The first revision that exists, its folder, and whether the Hub failed to answer."""
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

    failures: list[Exception] = []
    for revision in _REVISIONS:
        try:
            # After a failure only the cache is asked: a tag that did not answer must not let main be fetched instead.
            return revision, Path(download(revision=revision, local_files_only=bool(failures))), bool(failures)
        except RevisionNotFoundError:
            if revision == _REVISIONS[-1]:
                raise
        except LocalEntryNotFoundError as error:
            failures.append(error)
    raise failures[0]


def cause_of(error: Exception) -> str:
    """The cause and the remedy of a failed Hub download, as the end of a sentence."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return "it is gated. Accept its terms on its page there, and log in with `hf auth login`"
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "it does not exist there, or is private. Check the name, or log in with `hf auth login`"
    detail = " ".join(str(error).split()[:30]).rstrip(".")
    return f"{type(error).__name__}: {detail}. Check the connection and the disk, and try again to continue"
