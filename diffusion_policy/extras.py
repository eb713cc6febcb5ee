"""Importing the packages that only an extra installs."""

from importlib import import_module
from types import ModuleType

from diffusion_policy.errors import UserError


def require(module_name: str, extra: str) -> ModuleType:
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"This needs {module_name.partition('.')[0]}, which cannot be imported ({error}). "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from error
