from collections import defaultdict

import numpy as np
import pytest


def _values(name, column):
    return [cell[0].values.to_numpy() for cell in column] if name.endswith(":blob") else column.to_pylist()


class Saved:
    """One recording of an .rrd file, as Rerun's own reader gives it."""

    def __init__(self, chunks):
        self.rows = defaultdict(list)
        for chunk in chunks:
            batch = chunk.to_record_batch()
            columns = {name: _values(name, batch[name]) for name in batch.schema.names}
            self.rows[chunk.entity_path] += [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
        self.name = [row[key][0] for row in self.rows["/__properties"] if (key := "RecordingInfo:name") in row][-1]

    def column(self, entity, component, timeline="step"):
        """The times in order, and the component's list at each."""
        rows = sorted((row for row in self.rows[entity] if timeline in row), key=lambda row: row[timeline])
        return [row[timeline] for row in rows], [row[component] for row in rows]

    def numbers(self, entity):
        return np.array(self.column(entity, "Scalars:scalars")[1])

    def pictures(self, entity, kind="EncodedImage"):
        import cv2

        files = self.column(entity, f"{kind}:blob")[1]
        frames = np.stack([cv2.imdecode(each, cv2.IMREAD_UNCHANGED) for each in files])
        return frames[..., ::-1] if frames.ndim == 4 else frames

    def events(self):
        return [(step, text) for step, (text,) in zip(*self.column("/events", "TextLog:text"), strict=True)]


@pytest.fixture(scope="session")
def read_rrd():
    """The recordings of a file, by their names."""
    reading = pytest.importorskip("rerun.chunk")

    def read_rrd(path):
        reader = reading.RrdReader(path)
        return {(each := Saved(reader.stream(store=entry).to_chunks())).name: each for entry in reader.recordings()}

    return read_rrd
