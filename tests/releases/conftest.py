"""Shared fixtures for the tests that earlier releases' programs and files keep working.

The `test_public_*` files use only what the README, the docs and the examples of version 0.1.0 show. A change that
fails one of their tests needs an upgrade step in the changelog.
"""

import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import diffusion_policy


@pytest.fixture
def run(command):
    """Runs a command that must succeed."""

    def run(*words):
        done = command(*words)
        assert done.status == 0, done.err
        return done

    return run


@pytest.fixture
def assert_names_import():
    """Checks a module's names, each given with its parameters: by position up to a star, and by keyword after it."""

    def assert_names_import(module, names):
        for name, parameters in names.items():
            found = getattr(importlib.import_module(module), name)
            if parameters:
                positional, _, keywords = (part.split() for part in parameters.partition("*"))
                signature = inspect.signature(found)
                assert list(signature.parameters)[: len(positional)] == positional, name
                signature.bind_partial(*positional, **dict.fromkeys(keywords))

    return assert_names_import


@pytest.fixture
def read_json():
    return lambda path: json.loads(Path(path).read_text())


@pytest.fixture
def metrics_of():
    return lambda folder: [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def shapes_of():
    return lambda policy: {name: tuple(feature.shape) for name, feature in policy.spec.observations.items()}


@pytest.fixture
def history_for():
    """Gives the stored inputs of version 0.1.0 that a policy observes."""
    with np.load(Path(__file__).parents[1] / "fixtures/v1/inputs.npz") as inputs:
        yield lambda policy: {name: inputs[name][:, -policy.spec.obs_horizon :] for name in policy.spec.observations}


@pytest.fixture
def chunks_of(history_for):
    def chunks_of(policy):
        policy = diffusion_policy.load(policy, device="cpu") if isinstance(policy, str | Path) else policy
        return policy.predict(history_for(policy), seed=0)

    return chunks_of
