import pytest

import diffusion_policy


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Shared between tests: copy its folder before changing it."""
    return diffusion_policy.export("pusht-image-improved", tmp_path_factory.mktemp("onnx")).out
