"""The registry of encoders, tasks, datasets and so on, by the name that a user or a checkpoint gives for each.

Code is imported when its name is asked for. A name that ends in / or : stands for every name that starts so.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from diffusion_policy.errors import SettingsError

_METAWORLDS = ("metaworld/", "metaworld-joints/", "metaworld-depth/", "metaworld-points/")
TABLES = {
    "encoders": {
        "vector": "encoders.vector:VectorConfig",
        "motion": "encoders.vector:MotionConfig",
        "stage": "encoders.vector:ProprioceptionConfig",
        "hand": "encoders.hand.camera:HandConfig",
        "objects": "encoders.objects.encoder:ObjectsConfig",
        "silhouette": "encoders.objects.silhouette:SilhouetteConfig",
        "object-poses": "encoders.poses:ObjectPosesConfig",
        "depth": "encoders.hand.depth:DepthConfig",
        "points": "encoders.points:PointsConfig",
        "instruction": "encoders.instruction:InstructionConfig",
        "compact": "encoders.keypoints:KeypointsConfig",
        "resnet18": "encoders.resnet:ResNetConfig",
        "pretrained": "encoders.resnet:PretrainedConfig",
        "lerobot": "encoders.resnet:LeRobotConfig",
        "relative-points": "encoders.keypoints:RelativePointsConfig",
        "relative-poses": "encoders.poses:RelativePosesConfig",
        "planar": "tasks.pusht.scene:PlanarConfig",
        "body": "tasks.pusht.body:BodyConfig",
        "body-details": "tasks.pusht.body:DetailsConfig",
        "body-partners": "tasks.pusht.body:PartnersConfig",
    },
    "codecs": {
        "offsets": "actions.codecs:OffsetsConfig",
        "targets": "actions.codecs:TargetsConfig",
        "rotations": "actions.codecs:RotationsConfig",
        "gripper-frame": "actions.codecs:GripperFrameConfig",
        "scale": "actions.codecs:ScaleConfig",
        "body-frame": "tasks.pusht.body:BodyFrameConfig",
    },
    "denoisers": {
        "compact": "models.denoisers.unet:CompactUnetConfig",
        "mlp": "models.denoisers.mlp:MlpConfig",
        "unet": "models.denoisers.unet:UnetConfig",
        "transformer": "models.denoisers.transformer:TransformerConfig",
    },
    "objectives": {
        "flow": "models.objectives:Flow",
        "coarse": "models.objectives:CoarseFlow",
        "noise": "models.ddpm:NoisePrediction",
        "velocity": "models.ddpm:VelocityPrediction",
        "diffusers": "models.ddpm:DiffusersPrediction",
    },
    "describers": {"contacts": "tasks.pusht.body:ContactsConfig"},
    "tasks": {
        "pusht": "tasks.pusht.task:PushT",
        "pusht_sim/PushT-v0": "tasks.pusht.task:PushT",
        "pusht_sim/PushTImage-v0": "tasks.pusht.task:PushT",
        "pusht-pair": "tasks.pusht.task:PushTPair",
        "pettingzoo:": "tasks.gym_task:ZooTask",
        **dict.fromkeys(_METAWORLDS, "tasks.metaworld.task:MetaWorldTask"),
        "metaworld-mt50/": "tasks.metaworld.task:Mt50Task",
        "aloha/transfer-cube": "tasks.aloha.task:TransferCube",
        "aloha-human/": "tasks.aloha.task:HumanTask",
        "robomimic/": "tasks.robomimic.task:RobomimicTask",
    },
    "datasets": {
        "pusht-bundled": "tasks.pusht:bundled_data",
        "pusht-human": "tasks.pusht:human_data",
        **dict.fromkeys(_METAWORLDS, "tasks.metaworld.task:MetaWorldTask.data"),
        "metaworld-mt50/": "tasks.metaworld.task:Mt50Task.data",
        "aloha/transfer-cube": "tasks.aloha.task:TransferCube.data",
        "replayed:": "tasks.aloha.task:replayed_data",
        "drawn:": "tasks.robomimic.task:drawn_data",
        "moved:": "tasks.arms.demonstrations:moved_data",
    },
    "bundles": {"policies": "tasks.pusht:POLICIES", "presets": "tasks.pusht:PRESETS"},
    "importers": {"notebooks": "tasks.pusht.notebooks:import_checkpoint"},
}
EXTENSIBLE = ("encoders", "tasks")
"""The tables to which installed packages can add, by an entry point in the group `diffusion_policy.TABLE`."""
DEFAULT_TASK, DEFAULT_DATA = "pusht", "pusht-bundled"
"""The task that `record` opens, and the dataset that `train` reads, unless others are named."""


def _targets(table: str) -> dict[str, str]:
    added = entry_points(group=f"{__package__}.{table}") if table in EXTENSIBLE else ()
    return {entry.name: entry.value for entry in added} | {
        name: f"{__package__}.{target}" for name, target in TABLES[table].items()
    }


def lookup(table: str, name: str) -> Any | None:
    for key, target in _targets(table).items():
        if name == key or (key[-1] in "/:" and name.startswith(key)):
            return resolve_name(target)
    return None


def every(table: str) -> Iterator[Any]:
    """Import and yield each object that is registered in `table`, the built-in ones before those of plugins."""
    targets = _targets(table)
    return map(resolve_name, dict.fromkeys(targets[name] for name in [*TABLES[table], *targets]))


def find(table: str, name: str, *, where: Callable[[Any], bool] | None = None) -> Any:
    """Import the object registered as `name`, or raise an error that lists the choices. `where` filters them."""
    if (found := lookup(table, name)) is None or (where and not where(found)):
        offered = ", ".join(key for key, target in _targets(table).items() if not where or where(resolve_name(target)))
        install = ", or install the package that adds it" * (table in EXTENSIBLE)
        raise SettingsError(f"There is no {name!r} among the {table}. Use one of {offered}{install}.")
    return found
