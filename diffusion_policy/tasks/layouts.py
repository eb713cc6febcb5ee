"""Reading a dataset's layout when no task describes it."""

import logging

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.spec import Feature
from diffusion_policy.tasks.task import Layout, View

log = logging.getLogger(__name__)

ACTION_NAMES = ("action", "actions")


def describe_columns(source: EpisodeSource) -> str:
    return ", ".join(f"{name} {column.shape}" for name, column in source.columns.items())


def action_column(source: EpisodeSource) -> str:
    for name in ACTION_NAMES:
        if name in source.columns and source.columns[name].kind == "vector":
            return name
    raise DataError(
        f"{source.path} has no vector column 'action', only {describe_columns(source)}. "
        "Store the actions as data/action, one row a step."
    )


def generic_layout(source: EpisodeSource, *, images: bool) -> Layout:
    """Observe every vector column and, with `images`, every image column."""
    action = action_column(source)
    views = {
        name: View(name, Feature(column.kind, column.shape))
        for name, column in sorted(source.columns.items())
        if column.kind != "other" and (images or column.kind == "vector")
    }
    action_view = views.pop(action)
    if not views:
        wanted = "image or vector" if images else "vector"
        raise DataError(
            f"{source.path} has no {wanted} column to observe, only {describe_columns(source)}. Add one under data/."
        )
    if ignored := sorted(source.columns.keys() - views.keys() - {action}):
        log.info("Ignoring %s.", ", ".join(ignored))
    return Layout(views, action_view)
