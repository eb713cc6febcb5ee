"""`python -m diffusion_policy` is the `diffusion-policy` command."""

from diffusion_policy.cli import main

raise SystemExit(main())
