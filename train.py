"""The same as `diffusion-policy train`."""

import sys

from diffusion_policy.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
