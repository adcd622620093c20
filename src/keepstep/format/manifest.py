"""The manifest: the description of one checkpoint, and its commit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from keepstep.errors import CorruptCheckpointError, UnstorableError
from keepstep.format.decode import MALFORMED, leaf_names
from keepstep.format.dtypes import DTYPES, byte_count
from keepstep.format.encode import Node
from keepstep.format.hashing import block_count
from keepstep.format.layout import SUFFIX
from keepstep.format.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_MANIFEST_BYTES, MAX_TENSORS
from keepstep.format.sealed import seal, unseal

MANIFEST = "manifest.json"
_NATIVE_SUFFIXES = (".ckpt", SUFFIX)

T = TypeVar("T")


class Chunk(NamedTuple):
    """A box within a tensor, stored row-major in one file. Each shard is one."""

    file: str
    start: int
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    hashes: tuple[str, ...]


class TensorEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]


class FileEntry(NamedTuple):
    size: int
    header_size: int
    header_hash: str


class NativeEntry(NamedTuple):
    """A file that a framework wrote, in its own format."""

    name: str
    size: int
    modified: int
    """Its time in nanoseconds. While that stands, it is known again without being read."""
    hashes: tuple[str, ...]


class ObjectEntry(NamedTuple):
    kind: str
    """How the adapter restores it: ``module``, ``optimizer``, ``tensor`` and so on."""
    type: str
    """The name of its class. It is only ever compared and shown."""
    tree: Node


@dataclass(frozen=True)
class Summary:
    """When and why a checkpoint was taken."""

    step: int = 0
    epoch: int = 0
    mid_epoch: bool = False
    reason: str = "request"
    created: float = 0.0
    launch: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Manifest:
    summary: Summary
    objects: Mapping[str, ObjectEntry]
    ranks: tuple[Node, ...]
    """For each rank, the state that is its own: position, generators, ``run.vars``."""
    aliases: Mapping[str, str]
    tensors: Mapping[str, TensorEntry]
    files: Mapping[str, FileEntry]
    not_finite: tuple[str, ...] = ()
    """The parameters that hold NaN or infinity."""
    native: NativeEntry | None = None

    @property
    def size(self) -> int:
        """Of all its files, in bytes."""
        return sum(f.size for f in self.files.values()) + (self.native.size if self.native else 0)

    def stored_name(self, name: str) -> str:
        return self.aliases.get(name, name)

    def tensor(self, name: str) -> TensorEntry:
        return self.tensors[self.stored_name(name)]


def is_plain_name(name: object) -> bool:
    """Whether ``name`` can only mean a tensor file directly inside a checkpoint."""
    return is_native_name(name, (SUFFIX,)) and not any(mark in str(name) for mark in "\\:")


def is_native_name(name: object, suffixes: tuple[str, ...] = _NATIVE_SUFFIXES) -> bool:
    """Whether ``name`` can only mean a framework's checkpoint file directly inside a folder."""
    return (
        isinstance(name, str)
        and name.endswith(suffixes)
        and name.isprintable()
        and len(name.encode()) <= 255
        and "/" not in name
    )


def dump(manifest: Manifest) -> bytes:
    summary = manifest.summary
    data = seal(
        {
            **vars(summary),
            "metrics": json_metrics(summary.metrics),
            "world_size": max(1, len(manifest.ranks)),
            "not_finite": manifest.not_finite,
            "files": {name: entry._asdict() for name, entry in manifest.files.items()},
            **({"native": manifest.native._asdict()} if manifest.native else {}),
            "objects": {name: entry._asdict() for name, entry in manifest.objects.items()},
            "ranks": manifest.ranks,
            "aliases": manifest.aliases,
            "tensors": {
                name: {**entry._asdict(), "chunks": [chunk._asdict() for chunk in entry.chunks]}
                for name, entry in manifest.tensors.items()
            },
        }
    )
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnstorableError(
            f"the manifest would take {len(data):,} bytes, over the limit of "
            f"{MAX_MANIFEST_BYTES:,}. Keep bulk data in tensors or NumPy arrays"
        )
    return data


def json_metrics(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so these become strings that ``float`` reads."""
    return {name: x if math.isfinite(x) else repr(x) for name, x in metrics.items()}


def parse(data: bytes, where: str) -> Manifest:
    """Read a manifest, and check that all it says is consistent and stays inside its folder."""
    document = unseal(data, where)
    try:
        if len(document["tensors"]) + len(document["aliases"]) > MAX_TENSORS:
            raise ValueError(f"it lists over {MAX_TENSORS:,} tensors, which is the limit")
        manifest = _build(document)
        _check_files(manifest)
        _check_references(manifest)
    except MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptCheckpointError(f"{where} is not a valid manifest: {cause[:300]}") from None
    return manifest


def _build(document: dict[str, Any]) -> Manifest:
    config = document["config"]
    summary = Summary(
        step=_count(document["step"]),
        epoch=_count(document["epoch"]),
        mid_epoch=_typed(document["mid_epoch"], bool),
        reason=_typed(document["reason"], str),
        created=float(document["created"]),
        launch=_count(document["launch"]),
        metrics={
            name: x if type(x) is int else float(x) for name, x in document["metrics"].items()
        },
        config=None if config is None else _typed(config, dict),
    )
    return Manifest(
        summary=summary,
        objects={
            name: ObjectEntry(_typed(o["kind"], str), _typed(o["type"], str), o["tree"])
            for name, o in document["objects"].items()
        },
        ranks=tuple(_typed(document["ranks"], list)),
        aliases={name: _typed(first, str) for name, first in document["aliases"].items()},
        tensors={name: _tensor(entry) for name, entry in document["tensors"].items()},
        files={
            name: FileEntry(_count(f["size"]), _count(f["header_size"]), str(f["header_hash"]))
            for name, f in document["files"].items()
        },
        not_finite=tuple(map(str, document["not_finite"])),
        native=_native(document["native"]) if "native" in document else None,
    )


def _native(entry: dict[str, Any]) -> NativeEntry:
    name, size, hashes = entry["name"], _count(entry["size"]), tuple(entry["hashes"])
    if not is_native_name(name):
        raise ValueError(f"{name!r} is not the name of a checkpoint file")
    if len(hashes) != block_count(size):
        raise ValueError(f"{name} has the wrong number of hashes")
    return NativeEntry(name, size, _count(entry["modified"]), hashes)


def _tensor(entry: dict[str, Any]) -> TensorEntry:
    dtype, shape = entry["dtype"], _shape(entry["shape"])
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}")
    chunks = tuple(
        Chunk(
            _typed(chunk["file"], str),
            _count(chunk["start"]),
            _shape(chunk["origin"]),
            _shape(chunk["shape"]),
            tuple(chunk["hashes"]),
        )
        for chunk in entry["chunks"]
    )
    for chunk in chunks:
        if any(o + n > most for o, n, most in zip(chunk.origin, chunk.shape, shape, strict=True)):
            raise ValueError("a chunk lies outside its tensor")
        if len(chunk.hashes) != block_count(byte_count(dtype, chunk.shape)):
            raise ValueError("a chunk has the wrong number of hashes")
    if not chunks or sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise ValueError("a tensor's chunks do not add up to it")
    return TensorEntry(dtype, shape, chunks)


def _check_files(manifest: Manifest) -> None:
    """Header and chunks must tile each file: then every byte has a hash, and none is read twice."""
    spans: dict[str, list[tuple[int, int]]] = {name: [] for name in manifest.files}
    for entry in manifest.tensors.values():
        for chunk in entry.chunks:
            spans[chunk.file].append((chunk.start, byte_count(entry.dtype, chunk.shape)))
    for name, file in manifest.files.items():
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is not a tensor file inside the checkpoint")
        if file.header_size > MAX_HEADER_BYTES + 8:
            raise ValueError(f"the header of {name} is over the limit of {MAX_HEADER_BYTES:,}")
        at = file.header_size
        for start, size in [*sorted(spans[name]), (file.size, 0)]:
            if start != at:
                raise ValueError(f"the tensors of {name} overlap or leave a gap")
            at += size


def _check_references(manifest: Manifest) -> None:
    seen: set[str] = set()
    for tree in (*(entry.tree for entry in manifest.objects.values()), *manifest.ranks):
        for name in leaf_names(tree):
            if name in seen or manifest.stored_name(name) not in manifest.tensors:
                raise ValueError(f"tensor {name!r} is used twice, or is not listed")
            seen.add(name)


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} stands where a count belongs")
    return value


def _shape(value: list[Any]) -> tuple[int, ...]:
    if len(value) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has over {MAX_DIMENSIONS} dimensions")
    shape = tuple(map(_count, value))
    if math.prod(n or 1 for n in shape) >= 2**58:
        raise ValueError(f"no tensor has the shape {shape}")
    return shape
