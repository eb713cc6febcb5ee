"""What `view --save` costs beside only reading the frames, and that its memory does not grow with the data."""

import tempfile
import time
from pathlib import Path

import diffusion_policy
from large_data import FPS, make_dataset
from timing import command

EPISODE_STEPS = 10 * FPS


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        make_dataset(data := Path(name, "data"), 8, EPISODE_STEPS)
        with diffusion_policy.open_data(data, episodes="0-6") as source:
            started = time.perf_counter()
            for key in (key for key, column in source.columns.items() if column.kind == "image"):
                for block in source.blocks(key):
                    source.read(key, *block)
            reading_s = time.perf_counter() - started
        spent_s = []
        for count in (1, 8):
            file = Path(name, f"{count}.rrd")
            seconds, peak_mb = command("view", data, "--episodes", f"0-{count - 1}", "--save", file)
            spent_s.append(seconds)
            size_mb = file.stat().st_size / 1e6
            print(f"{count} x {EPISODE_STEPS} steps: {seconds:.1f} s, {peak_mb:,.0f} MB, a file of {size_mb:,.0f} MB.")
    print(
        f"Each further episode takes {(spent_s[1] - spent_s[0]) / reading_s:.1f} times as long as decoding its videos."
    )


if __name__ == "__main__":
    main()
