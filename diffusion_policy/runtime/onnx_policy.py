"""A policy that `export` wrote. It needs NumPy and onnxruntime, and nothing else."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import CheckpointError, require
from diffusion_policy.runtime.instructions import Instructions
from diffusion_policy.runtime.observations import blank_history
from diffusion_policy.runtime.old_formats import described_export, made_safe, with_decoded_quaternions
from diffusion_policy.runtime.policy import LoadedPolicy, blocks, checked_chunks, memory_for
from diffusion_policy.runtime.predictor import Seed, draw_noise
from diffusion_policy.spec import COMMITTED, Spec
from diffusion_policy.storage import read_versioned_json, refuse_lfs_pointer

FORMAT_VERSION = 3
GRAPH_FILE, DESCRIPTION_FILE = "policy.onnx", "policy.json"
NOISE, MEMORY, PREFIX, ACTIONS, NEXT_MEMORY = "noise", "memory", "committed", "actions", "next_memory"
_REMEDY = "Copy the whole folder again, or export it again."


def input_name(feature: str) -> str:
    return PREFIX if feature == COMMITTED else f"observation/{feature}"


def find_export(path: Path) -> Path | None:
    """The folder of the export at `path`, which may be the folder or one of its files. None if there is none."""
    folder = path.parent if path.name in (GRAPH_FILE, DESCRIPTION_FILE) else path
    return folder if (folder / DESCRIPTION_FILE).is_file() or (folder / GRAPH_FILE).is_file() else None


class OnnxPolicy(LoadedPolicy):
    def __init__(self, graph: bytes, description: dict[str, Any], threads: int | None = None) -> None:
        """Load the ONNX `graph` from bytes, so that it cannot refer to external files."""
        onnxruntime = require("onnxruntime", "onnx")
        self.spec, self.about = Spec.from_plain(description["spec"]), dict(description["about"])
        self._noise_shape = tuple(map(int, description["noise_shape"]))
        if known := self.spec.instructions:
            embeddings = np.array(description["embeddings"], np.float32)
            self.instructions = Instructions(known, embeddings, str(description["text_model"]))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
        # Threads that spin between plans would take the cores from the robot's own loop.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = {entry.name for entry in self._session.get_inputs()}
        if description["format_version"] == 1:
            self.spec = described_export(self.spec, graph, self.about)
            if self.spec.action_size >= 4 and not self.spec.action.rotations:  # Fine-tuning did not pass the flag on.
                self.spec = with_decoded_quaternions(self.spec, self.predict(blank_history(self.spec, 4), 0, full=True))
        elif description["format_version"] == 2:
            self.spec = made_safe(self.spec)

    @classmethod
    def open(cls, folder: Path, threads: int | None = None) -> "OnnxPolicy":
        require("onnxruntime", "onnx")
        description = read_versioned_json(folder / DESCRIPTION_FILE, FORMAT_VERSION)
        refuse_lfs_pointer(folder / GRAPH_FILE, CheckpointError)
        try:
            graph = (folder / GRAPH_FILE).read_bytes()
            if zlib.crc32(graph) != description["graph_crc32"]:
                raise ValueError(f"{GRAPH_FILE} is not the file that {DESCRIPTION_FILE} was written for")
            return cls(graph, description, threads)
        except Exception as error:  # onnxruntime's errors share no base class of their own.
            raise CheckpointError(f"The export in {folder} is incomplete or damaged ({error}). {_REMEDY}") from error

    def predict(
        self,
        history: Mapping[str, ArrayLike],
        seed: Seed = None,
        *,
        full: bool = False,
        memory: np.ndarray | None = None,
        committed: ArrayLike | None = None,
    ) -> np.ndarray:
        spec = self.spec
        arrays = {input_name(name): array for name, array in self.inputs(history, committed).items()}
        batch = len(next(iter(arrays.values())))
        arrays[NOISE] = draw_noise(seed, batch, self._noise_shape)
        arrays[MEMORY] = memory_for(spec, batch, memory)
        chunks = np.empty((batch, spec.full_horizon, spec.action_size), np.float32)
        for rows in blocks(spec, batch):
            feed = {name: np.ascontiguousarray(arrays[name][rows]) for name in self._inputs | arrays.keys() & {PREFIX}}
            chunks[rows], *remembered = self._session.run(None, feed)
            if remembered:
                arrays[MEMORY][rows] = remembered[0]
        return checked_chunks(spec, chunks, full=full)
