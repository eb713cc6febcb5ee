"""The same as `diffusion-policy eval`."""

import sys

from diffusion_policy.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
