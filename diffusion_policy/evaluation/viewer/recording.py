"""The interface to Rerun: encoding an episode, and running Rerun's program to join and to show the recordings."""

import os
import re
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import rerun as rr
from rerun.blueprint import Blueprint

from diffusion_policy.errors import OutputError
from diffusion_policy.runtime.clouds import thinned
from diffusion_policy.storage import move_into_place, scratch_path

Write = Callable[[bytes], object]
Colour = tuple[int, int, int]
Entity = tuple[str, ...]
RERUN = (sys.executable, "-P", "-m", "rerun_cli")
"""The command that runs Rerun. With -P, a file called `rerun_cli` in the current folder is not run in its place."""
WINDOW_ARGUMENTS = ("--bind", "127.0.0.1", "--port", "auto", "--hide-welcome-screen", "--expect-data-soon")
LOSSLESS_SIDE = 128
"""Pictures up to this size are magnified on the screen, which would show JPEG's blocks, so they are kept as PNG."""
JPEG_QUALITY = 85
MAX_POINTS = 8192
MILLIMETRES_FROM = 100
"""Depth whose typical value is above this is taken to be in millimetres."""


def path_of(entity: Entity) -> str:
    """The entity's path in Rerun. A column's name stays one part of it, whatever characters it has."""
    return rr.new_entity_path(list(entity))


class Recording:
    """One episode in Rerun. Values are sent a column at a time, and pictures are compressed.

    `steps` always count from the episode's first. `times_s` (steps,) gives a second timeline.
    """

    def __init__(self, application: str, number: int, name: str, times_s: np.ndarray | None, write: Write) -> None:
        # Rerun's table shows the id. Recordings that share one are merged, even if they come from two files.
        self._stream = rr.RecordingStream(application, recording_id=f"episode-{number:06}-{uuid.uuid4().hex[:6]}")
        self._encoded, self._times_s, self._write = rr.binary_stream(self._stream), times_s, write
        self._depth_ranges: dict[Entity, np.ndarray] = {}
        self.sent_bytes = 0
        self.rename(name)

    def rename(self, name: str) -> None:
        self._stream.send_recording_name(name)

    def lay_out(self, blueprint: Blueprint) -> None:
        self._stream.send_blueprint(blueprint)

    def flush(self) -> None:
        data = self._encoded.read() or b""
        self.sent_bytes += len(data)
        self._write(data)

    def close(self) -> None:
        self._stream.disconnect()
        del self._encoded, self._stream
        # Rerun keeps two threads for each dropped recording, until `init` clears them. This one starts no recording.
        rr.init("diffusion-policy", init_logging=False)

    def pictures(self, entity: Entity, steps: np.ndarray, frames: np.ndarray) -> None:
        """Send RGB `frames`, uint8 (steps, height, width, 3)."""
        small = max(frames.shape[1:3]) <= LOSSLESS_SIDE
        suffix, options = (".png", []) if small else (".jpeg", [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        files = [cv2.imencode(suffix, cv2.cvtColor(each, cv2.COLOR_RGB2BGR), options)[1].tobytes() for each in frames]
        self._send(entity, steps, rr.EncodedImage.columns(blob=files, media_type=[f"image/{suffix[1:]}"] * len(files)))

    def depth(self, entity: Entity, steps: np.ndarray, frames: np.ndarray) -> None:
        """Send depth (steps, height, width), with zeros for holes, as 16-bit PNGs scaled by a power of ten."""
        if entity not in self._depth_ranges and len(valid := (some := frames[:, ::4, ::4])[some > 0]):
            # The colours then hold for the episode. Holes get the lowest, so the nearest things must lie above it.
            near, far = np.quantile(valid, [0.005, 0.97])
            self._depth_ranges[entity] = np.array([max(near - (far - near) / 8, 0), far])
        shown = self._depth_ranges.get(entity, np.array([0.0, 1.0]))
        # A sky or a sentinel far behind the scene saturates, and so does not cost the scene its resolution.
        scale = 10 ** np.floor(np.log10(65535 / min(frames.max() or 1, 10 * shown[1])))
        levels = np.rint(frames * np.float32(scale)).clip(0, 65535).astype(np.uint16)
        files, count = [cv2.imencode(".png", each)[1].tobytes() for each in levels], len(levels)
        columns = rr.EncodedDepthImage.columns(
            blob=files,
            media_type=["image/png"] * count,
            meter=np.full(count, scale * (1000 if shown.mean() > MILLIMETRES_FROM else 1)),
            depth_range=np.tile(scale * shown, (count, 1)),
        )
        self._send(entity, steps, columns)

    def clouds(self, entity: Entity, steps: np.ndarray, clouds: np.ndarray) -> None:
        """Send point clouds (steps, points, 3 or 6), with zeros for padding."""
        if clouds.shape[1] > MAX_POINTS:
            clouds = thinned(clouds, MAX_POINTS)
        real = clouds[..., :3].any(-1)
        points, colours = clouds[real], None
        if points.shape[1] > 3 and len(points):
            colours = (points[:, 3:] * (255 if points[:, 3:].max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8)
        self.style(entity, rr.Points3D.from_fields(radii=rr.Radius.ui_points(1.5)))
        self._send(entity, steps, rr.Points3D.columns(positions=points[:, :3], colors=colours).partition(real.sum(1)))

    def series(
        self,
        entity: Entity,
        steps: np.ndarray,
        values: np.ndarray,
        names: Sequence[str],
        colour: Colour | None = None,
        times_s: np.ndarray | None = None,
    ) -> None:
        """Plot `values` (steps, len(names)) as lines over time. `times_s` overrides the steps' own timestamps."""
        self.style(entity, rr.SeriesLines(names=list(names), colors=colour and [colour]))
        self._send(entity, steps, rr.Scalars.columns(scalars=values), times_s)

    def dots(self, entity: Entity, steps: np.ndarray, pixels: np.ndarray, colours: Sequence[Colour]) -> None:
        """Draw dots on an image at `pixels` (steps, count, 2). A dot with a NaN coordinate is hidden."""
        shown = np.isfinite(pixels).all(-1)
        palette = np.resize(np.array(colours, np.uint8), (pixels.shape[1], 3))
        self.style(entity, rr.Points2D.from_fields(radii=rr.Radius.ui_points(4)))
        columns = rr.Points2D.columns(positions=pixels[shown], colors=palette[np.nonzero(shown)[1]])
        self._send(entity, steps, columns.partition(shown.sum(1)))

    def paths(self, entity: Entity, steps: np.ndarray, pixels: np.ndarray, colour: Colour) -> None:
        """Draw polylines on an image through `pixels` (steps, count, length, 2). Points that are NaN are skipped."""
        strips = [line[np.isfinite(line).all(-1)] for line in pixels.reshape(-1, *pixels.shape[2:])]
        self.style(entity, rr.LineStrips2D.from_fields(colors=[colour], radii=rr.Radius.ui_points(1.5)))
        self._send(entity, steps, rr.LineStrips2D.columns(strips=strips).partition([pixels.shape[1]] * len(steps)))

    def event(self, step: int, text: str, level: str) -> None:
        self._send(("events",), np.array([step]), rr.TextLog.columns(text=[text], level=[level]))

    def states(self, entity: Entity, labels: np.ndarray, colours: Mapping[str, Colour]) -> None:
        """Draw a coloured timeline of discrete states, from `labels`, which holds one string for each timestep."""
        self.style(entity, rr.StateConfiguration(values=list(colours), colors=list(colours.values())))
        steps = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
        self._send(entity, steps, rr.StateChange.columns(state=labels[steps].tolist()))

    def style(self, entity: Entity, style: rr.AsComponents) -> None:
        self._stream.log(path_of(entity), style, static=True, strict=True)

    def _send(
        self,
        entity: Entity,
        steps: np.ndarray,
        columns: Iterable[rr.ComponentColumn],
        times_s: np.ndarray | None = None,
    ) -> None:
        timelines = [rr.TimeColumn("step", sequence=steps)]
        if self._times_s is not None:
            times_s = self._times_s.take(steps, mode="clip") if times_s is None else times_s
            timelines.append(rr.TimeColumn("time", duration=np.rint(1e6 * times_s).astype("timedelta64[us]")))
        self._stream.send_columns(path_of(entity), timelines, columns, strict=True)


def require_new_file(path: Path) -> None:
    if path.suffix != ".rrd":
        raise OutputError(f"Rerun opens a recording by its suffix, and {path} has another. End it in .rrd.")
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists, and nothing is overwritten. Choose another with --save.")


@contextmanager
def writing(path: Path) -> Iterator[Write]:
    """Yield a function that takes encoded recordings. The file appears only when it is complete."""
    remedy = "Check space and permissions, or choose another place with --save."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Each encoded piece has its own index, so pieces cannot be concatenated. `rrd filter` merges them as a stream.
        with scratch_path(path) as partial:
            arguments = ("rrd", "filter", "--output", str(partial.absolute()))
            with _rerun(arguments, f"Cannot write {path}", remedy) as write:
                yield write
            move_into_place(partial, path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def show(path: Path) -> None:
    """Show the file until the window is closed. Rerun gets its path: over 100 MB on standard input hangs it."""
    remedy = "Without a screen or a graphics driver, use --save FILE.rrd, and view that on another computer."
    with _rerun((str(path.absolute()), *WINDOW_ARGUMENTS), "Rerun's window failed", remedy):
        pass


@contextmanager
def _rerun(arguments: tuple[str, ...], failure: str, remedy: str) -> Iterator[Write]:
    """Run Rerun's program, and yield a function that writes to its input. If it fails, raise `OutputError`."""
    import psutil

    # Rerun sends no usage statistics where CI is set. Its only other switch would change the user's own settings.
    environment = {**os.environ, "CI": "1", "NO_COLOR": "1"}
    environment.pop("FORCE_RERUN_ANALYTICS", None)
    with tempfile.TemporaryFile() as logs:
        process = psutil.Popen([*RERUN, *arguments], stdin=subprocess.PIPE, stdout=logs, stderr=logs, env=environment)
        all_taken = False
        try:
            with suppress(BrokenPipeError), process.stdin:  # It has ended early, and has said why.
                yield process.stdin.write
                all_taken = True
            status = process.wait()
        except BaseException:
            with suppress(psutil.NoSuchProcess):  # The Python process is a launcher, so kill its children too.
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.wait()
            raise
        if status or not all_taken:
            logs.seek(0)
            lines = logs.read().decode(errors="replace").strip().splitlines() or [f"exit status {status}"]
            cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
            cause = re.sub(r"^.*\.rs:\d+: ", "", cause).strip(" .")  # Its place in Rerun's source helps nobody.
            raise OutputError(f"{failure} ({cause}). {remedy}")
