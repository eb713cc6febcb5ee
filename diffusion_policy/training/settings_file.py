"""`--config FILE.toml`: the flags of `train`, written down."""

import codecs
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from diffusion_policy.errors import SettingsError
from diffusion_policy.training.changes import require_known
from diffusion_policy.training.settings import Settings

MAX_BYTES = 2**20
NAMES = [*(entry.name for entry in fields(Settings)), "out", "resume"]


def read_settings_file(path: Path) -> dict[str, Any]:
    """Keys may have dashes or underscores."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise SettingsError(f"{path} is over 1 MB, so it is not a settings file. Check --config.")
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        content = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except UnicodeError as error:
        raise SettingsError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f'{path} is not valid TOML: {error}. Write lines such as preset = "fast".') from error
    changes = {key.replace("-", "_"): value for key, value in content.items()}
    if len(changes) < len(content):
        raise SettingsError(f"{path} gives a setting twice, with dashes and with underscores. Remove one.")
    require_known(changes, NAMES, f" in {path}")
    if not isinstance(changes.get("out", ""), str) or not isinstance(changes.get("resume", False), bool):
        raise SettingsError(f"In {path}, out must be a path in quotes, and resume true or false.")
    return changes
