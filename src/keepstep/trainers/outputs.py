"""Writing a file or folder for another program: all of it, or nothing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keepstep.errors import KeepstepError, storage_errors
from keepstep.storage.local import LocalStorage


@contextmanager
def drafted(output: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields where to write. When the block ends, that is synced and becomes ``output``."""
    target = Path(LocalStorage(output, "output").root)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise KeepstepError(f"{target} exists, and is not overwritten: remove it, or name another")
    with storage_errors(f"could not write {target}"):
        parent = LocalStorage(target.parent)
        parent.make_folder("")
        with tempfile.TemporaryDirectory(".keepstep-draft", ".", target.parent) as scratch:
            yield (draft := Path(scratch, target.name))
            for written in (*draft.rglob("*"), draft):
                parent.sync_folder(str(written))
            parent.rename(str(draft), target.name)
