"""``keepstep export``: converts a checkpoint to .pth, safetensors or DF-GAN's files."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from keepstep._log import warn
from keepstep._units import size_text
from keepstep.cli import common, progress
from keepstep.cli.common import JsonOption
from keepstep.cli.opening import AnyCheckpoint, BestOption, TrustedOption, need_torch, read_any
from keepstep.errors import ArgumentError
from keepstep.format.manifest import MANIFEST
from keepstep.format.source import Source
from keepstep.interop.export import (
    Chosen,
    choose,
    dfgan_2020,
    dfgan_2022,
    nested,
    weights,
    write_safetensors,
)
from keepstep.interop.foreign.checkpoint import ForeignCheckpoint
from keepstep.storage.atomic_output import atomic_output, local_path

Writer = Callable[[BinaryIO], None]

_TORCH_SUFFIXES = (".pth", ".pt", ".tar", ".bin")


class Format(str, enum.Enum):
    """The values of ``--format``."""

    PTH = "pth"
    SAFETENSORS = "safetensors"
    DFGAN_2020 = "dfgan-2020"
    DFGAN_2022 = "dfgan-2022"


def export(
    path: AnyCheckpoint,
    target: Annotated[
        str, typer.Argument(help="The file to write, or the folder for DF-GAN's files.")
    ],
    layout: Annotated[
        Format | None,
        typer.Option(
            "--format", help="The format to write. By default, the target's suffix decides."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            "--only",
            metavar="NAME",
            help="Write only this object, or epoch, step, config or vars. NEW=OLD renames it. "
            "You can give several.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    best: BestOption = None,
    trusted: TrustedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint as files that need no keepstep: .pth, safetensors, or DF-GAN's."""
    local_path(target, "TARGET")  # Raises unless the target is a local path.
    place = Path(target).expanduser().absolute()
    layout = layout or _format_of(place)
    if layout is not Format.SAFETENSORS:
        need_torch("writing a .pth file")

    def write(source: Source) -> tuple[Source, list[Path]]:
        writers = _writers(source, choose(source, only or ()), layout, place)
        for file in writers:
            _check_target(file, source, force)
        with atomic_output(*writers, replace=force) as drafts:
            for draft, writer in zip(drafts, writers.values(), strict=True):
                with draft.open("xb") as stream:
                    writer(stream)
        return source, list(writers)

    with progress.shown("exporting"):
        source, files = read_any(path, trusted, write, best)
    if source.manifest.summary.mid_epoch and layout is not Format.SAFETENSORS:
        warn(f"{source.where} was saved mid-epoch, but the export counts only whole epochs")
    sizes = {str(file): file.stat().st_size for file in files}
    if as_json:
        written = [{"path": file, "size": size} for file, size in sizes.items()]
        common.say_json({"source": source.where, "format": layout.value, "files": written})
    for file, size in () if as_json else sizes.items():
        common.say(f"wrote {file} ({size_text(size)}) from {source.where}")


def _format_of(place: Path) -> Format:
    if place.suffix.lower() in _TORCH_SUFFIXES:
        return Format.PTH
    if place.suffix.lower() == ".safetensors":
        return Format.SAFETENSORS
    raise ArgumentError(
        f"the name {place.name!r} does not say what to write: end it in .pth or .safetensors, "
        f"or give --format, one of {', '.join(each.value for each in Format)}"
    )


def _writers(source: Source, chosen: Chosen, layout: Format, place: Path) -> dict[Path, Writer]:
    """Return each file to create, with the function that writes it."""
    if layout is Format.SAFETENSORS:
        return {place: partial(write_safetensors, source, weights(source, chosen))}
    from keepstep.torch.loading.pth import write_pth

    if layout is Format.PTH:
        return {place: partial(write_pth, source, nested(source, chosen))}
    lay_out = dfgan_2020 if layout is Format.DFGAN_2020 else dfgan_2022
    trees = lay_out(source, chosen)
    is_file = place.suffix.lower() in _TORCH_SUFFIXES and not place.is_dir()
    if is_file and len(trees) > 1:
        raise ArgumentError(
            f"{layout.value} is {len(trees)} files: give a folder, not {place.name}"
        )
    return {
        place if is_file else place / name: partial(write_pth, source, tree)
        for name, tree in trees.items()
    }


def _check_target(file: Path, source: Source, force: bool) -> None:
    if file.is_dir():
        raise ArgumentError(f"{file} is a folder: give the name of the file to write")
    if not os.path.lexists(file):
        return
    read = source.files if isinstance(source, ForeignCheckpoint) else ()
    is_read = file.exists() and any(map(file.samefile, read))
    if is_read or (file.suffix == ".safetensors" and (file.parent / MANIFEST).exists()):
        raise ArgumentError(f"{file} is part of a checkpoint, and is never replaced")
    if not force:
        raise ArgumentError(f"{file} exists. Give another name, or --force to replace it")
