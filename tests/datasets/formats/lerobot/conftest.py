import json
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest

CAMERA = "observation.images.top"


def encode(path, frames, times_s, codec="libx264rgb", layout="rgb24"):
    """Losslessly, each frame at its own time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"libx264rgb": {"qp": "0", "g": "7"}, "libx265": {"x265-params": "lossless=1:bframes=0:log-level=none"}}
    with av.open(str(path), "w", format="matroska" if codec == "ffv1" else "mp4") as file:
        stream = file.add_stream(codec, 30, options=options.get(codec, {}), pix_fmt=layout)
        stream.height, stream.width = frames.shape[1:3]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 60_000)
        for values, time_s in zip(frames, times_s, strict=True):
            if values.ndim == 2:
                frame = av.VideoFrame(stream.width, stream.height, layout)
                np.frombuffer(frame.planes[0], values.dtype).reshape(len(values), -1)[:, : stream.width] = values
            else:
                frame = av.VideoFrame.from_ndarray(values, "rgb24" if values.dtype == np.uint8 else "rgb48le")
            frame.pts, frame.time_base = round(time_s * 60_000), Fraction(1, 60_000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


@pytest.fixture
def draft(tmp_path):
    """A LeRobot dataset as parts that a test may spoil before `write()`. A frame's level is the number of its row.

    `tables` and `videos` are keyed by file. A video is its `frames`, its `times_s` and any other argument of `encode`.
    """
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def draft(version="v3.0", lengths=(10, 12, 9, 11), fps=10, together=99, name="draft", frames=None, **columns):
        starts, rows, shared = np.cumsum([0, *lengths]).tolist(), np.arange(sum(lengths)), version == "v3.0"
        steps, together = rows - np.repeat(starts[:-1], lengths), together if shared else 1
        columns = {
            "action": np.stack([rows, -rows], 1).astype("f4"),
            "episode_index": np.repeat(np.arange(len(lengths)), lengths),
            "frame_index": steps,
            "timestamp": (steps / fps).astype("f4"),
            "task_index": 0 * rows,
        } | columns
        features = {
            key: {"dtype": "image" if each.dtype == object else str(each.dtype)} for key, each in columns.items()
        }
        stem = "chunk-{chunk_index:03d}/file-{file_index:03d}" if shared else "chunk-000/episode_{episode_index:06d}"
        info = {"codebase_version": version, "fps": fps, "features": features | {CAMERA: {"dtype": "video"}}}
        info |= {"data_path": f"data/{stem}.parquet", "video_path": f"videos/{{video_key}}/{stem}.mp4"}
        parts = SimpleNamespace(root=tmp_path / name, info=info, records=[], tables={}, videos={}, camera=CAMERA)
        parts.show = lambda levels: np.tile(np.uint8(levels)[:, None, None, None], (1, 16, 16, 3))
        frames = parts.show(rows) if frames is None else frames
        for index, length in enumerate(lengths):
            first = starts[index - index % together]
            parts.records.append({"episode_index": index, "length": length, "tasks": ["push"]})
            if shared:
                parts.records[-1] |= {"dataset_from_index": starts[index]}
                for prefix in ("data", f"videos/{CAMERA}"):
                    parts.records[-1] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": index // together}
                for end, row in (("from", starts[index]), ("to", starts[index + 1])):
                    parts.records[-1][f"videos/{CAMERA}/{end}_timestamp"] = (row - first) / fps
            own = rows[first : starts[index + 1]]
            file = stem.format(chunk_index=0, file_index=index // together, episode_index=index)
            parts.tables[f"data/{file}.parquet"] = {key: values[own] for key, values in columns.items()}
            parts.videos[f"videos/{CAMERA}/{file}.mp4"] = {"frames": frames[own], "times_s": (own - first) / fps}

        def save(table, file):
            (parts.root / file).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, parts.root / file, row_group_size=7)

        def write(listing="meta/episodes/chunk-000/file-000.parquet" if shared else "meta/episodes.jsonl"):
            (parts.root / "meta").mkdir(parents=True, exist_ok=True)
            (parts.root / "meta/info.json").write_text(json.dumps(parts.info))
            if listing and listing.endswith(".jsonl"):
                (parts.root / listing).write_text("\n".join(map(json.dumps, parts.records)))
            elif listing:
                save(pa.Table.from_pylist(parts.records), listing)
            for file, table in parts.tables.items():
                save(pa.table({key: each if each.ndim == 1 else each.tolist() for key, each in table.items()}), file)
            for file, video in parts.videos.items():
                encode(parts.root / file, **video)
            return parts.root

        parts.write = write
        return parts

    return draft
