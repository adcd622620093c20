"""Opens a checkpoint of any format for a command. torch is imported only for torch's files."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from keepstep._extras import how_to_install
from keepstep.errors import KeepstepError
from keepstep.format.source import Source
from keepstep.interop.open_any import full_name, read_source
from keepstep.policy.retention import Best
from keepstep.rundir.lookup import checked_best

T = TypeVar("T")

AnyCheckpoint = Annotated[
    str,
    typer.Argument(
        help="The path or URL of a checkpoint in any known format, or of a folder of them."
    ),
]
TrustedOption = Annotated[
    bool,
    typer.Option(
        "--trusted", help="Allow a torch file to run code. Use it only on files you trust."
    ),
]


BestOption = Annotated[
    str | None,
    typer.Option(
        "--best",
        metavar="METRIC",
        help="Take the run's checkpoint with the best value of this metric. Add :min or :max "
        "to say which is best.",
    ),
]


def read_any(path: str, trusted: bool, use: Callable[[Source], T], best: str | None = None) -> T:
    def read_torch(file: str, kind: str) -> Any:
        need_torch(f"{file} is a torch file, and reading it")
        from keepstep.torch.loading.pth import unpickle

        return unpickle(file, kind, trusted=trusted)

    metric, _, mode = (best or "").rpartition(":")
    wanted = Best(metric, mode) if metric and mode in ("min", "max") else checked_best(best)
    return read_source(full_name(path, "PATH"), read_torch, use, wanted)


def need_torch(doing: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise KeepstepError(f"{doing} needs PyTorch: {how_to_install('torch')}")
