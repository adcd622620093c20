"""Looking up a library's classes without importing it."""

from __future__ import annotations

import sys
from typing import Any


def classes(name: str, *modules: str) -> tuple[type[Any], ...]:
    """Return the class ``name`` of each of ``modules`` that the script has imported."""
    found = (getattr(sys.modules.get(module), name, None) for module in modules)
    return tuple(each for each in found if isinstance(each, type))
