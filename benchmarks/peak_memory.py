"""Run a `diffusion-policy` command, then print its peak memory in megabytes. Linux and macOS."""

import resource
import subprocess
import sys

if __name__ == "__main__":
    # From a small process of its own, because a child's peak starts at that of its parent.
    status = subprocess.run([sys.executable, "-m", "diffusion_policy", *sys.argv[1:]]).returncode
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
    sys.exit(status)
