import json

import numpy as np
import pytest

from diffusion_policy.datasets.convert import convert
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.subset import JoinedSource

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def with_tasks(draft):
    """One step for each task, with the tasks listed as that version does it."""

    def with_tasks(name, version, tasks):
        parts = draft(version, [1] * len(tasks), name=name, task_index=np.array(list(tasks)))
        for record, text in zip(parts.records, tasks.values(), strict=True):
            record["tasks"] = [text] if version == "v2.0" else None
        meta = parts.write() / "meta"
        if version == "v2.1":
            lines = (json.dumps({"task_index": number, "task": text}) for number, text in tasks.items())
            (meta / "tasks.jsonl").write_text("\n".join(lines))
        elif version == "v3.0":
            table = pa.table({"task_index": list(tasks), "__index_level_0__": list(tasks.values())})
            pq.write_table(table, meta / "tasks.parquet")
        return open_source(parts.root)

    return with_tasks


def test_task_numbers_follow_their_texts_even_through_a_conversion(with_tasks, tmp_path):
    with with_tasks("c", "v2.0", {0: "wipe", 1: "push"}) as source:
        convert(source, tmp_path / "c.zarr")
    parts = [with_tasks("a", "v2.1", {0: "push", 1: "lift"}), with_tasks("b", "v3.0", {0: "lift", 1: "pour"})]
    with JoinedSource([*parts, open_source(tmp_path / "c.zarr")]) as joined:
        assert joined.read_all("task_index").ravel().tolist() == [0, 1, 1, 2, 3, 0]
        assert "renumbered: ['0: push', '1: lift', '2: pour', '3: wipe']" in joined.warnings[0]


def test_numbers_that_agree_stay_and_nothing_is_said(with_tasks):
    with JoinedSource(
        [with_tasks("a", "v2.1", {3: "push"}), with_tasks("b", "v3.0", {3: "push", 0: "lift"})]
    ) as joined:
        assert (joined.read_all("task_index").ravel().tolist(), joined.warnings) == ([3, 3, 0], [])


@pytest.mark.parametrize("other", [0, 1])
def test_numbers_without_texts_are_left_out_if_they_collide(save, columns, other):
    paths = [save(columns | {"task_index": np.full(12, n)}, name=name) for name, n in (("a", 0), ("b", other))]
    with JoinedSource([open_source(path) for path in paths]) as joined:
        assert ("task_index" in joined.columns, len(joined.warnings)) == (bool(other), 1 - other)
