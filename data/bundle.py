"""Put a trained policy into the package, with float16 weights: `python data/bundle.py RUN NAME`."""

import argparse
import shutil
from pathlib import Path

from diffusion_policy.models.checkpoint import CURVES_FILE, save_checkpoint
from diffusion_policy.tasks.loading import load_torch
from pusht_data import POLICIES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder")
    parser.add_argument("name", choices=POLICIES, help="the bundled policy to replace")
    arguments = parser.parse_args()
    policy = load_torch(arguments.run, device="cpu")
    save_checkpoint(POLICIES[arguments.name], policy.network, half=True)
    shutil.copyfile(Path(arguments.run, CURVES_FILE), POLICIES[arguments.name] / CURVES_FILE)
    print(f"Wrote {POLICIES[arguments.name]}")
