name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run

  lerobot:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: plugins/lerobot/pyproject.toml
      - run: make test-lerobot

  # A user's first day: the documented install, stored files, and every command.
  first-run:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python -m pip install --only-binary ":all:" -c constraints.txt ".[all,dev]"
      - run: diffusion-policy train --data pusht-bundled --minutes 1 --out runs/first
      - run: diffusion-policy eval runs/first --episodes 10 --seed 50000
      - run: python benchmarks/gpu.py --device cpu --presets fast --task none
      - run: >-
          pytest tests/releases --ignore-glob "*549ed9c*"
          tests/test_storage.py tests/test_open_files.py
