"""OmegaConf's containers, which Hydra scripts pass around, as dicts and lists."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any


def is_container(value: object) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.Container)


def resolved(container: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(container, resolve=True)


def as_written(container: Any) -> Any:
    """Only references to other keys are resolved. ``${oc.env:TOKEN}`` may be a secret."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(container, resolve=False)
    for key, text in list(written.items() if isinstance(written, dict) else enumerate(written)):
        if not (isinstance(text, str) and ":" in text):
            with suppress(Exception):  # A missing value, which the script may never read.
                value = container[key]
                written[key] = as_written(value) if is_container(value) else value
    return written
