"""The policy scales its own inputs and outputs, so the processors only carry out `--rename_map`."""

from typing import Any

from lerobot.processor import RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines

from lerobot_policy_dp.configuration_dp import DPConfig


def make_dp_pre_post_processors(
    config: DPConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> tuple[Any, Any]:
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    return make_policy_processor_pipelines([RenameObservationsProcessorStep(**renaming)], [])


make_dp_pre_post_processors_from_pretrained = make_dp_pre_post_processors
