"""Writes a manifest as JSON, and parses one. Parsing validates every name, number and offset."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, TypeVar

from keepstep._gc import collector_paused
from keepstep.errors import CorruptCheckpointError, UnstorableError
from keepstep.format.boxes import Box, is_grid
from keepstep.format.checksums import SHARDED_VERSION, block_count, block_size, seal, unseal
from keepstep.format.config import plain_config
from keepstep.format.decode import MALFORMED, leaf_names
from keepstep.format.dtypes import DTYPES, byte_count
from keepstep.format.layout import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_MANIFEST_BYTES, MAX_TENSORS
from keepstep.format.manifest import (
    Chunk,
    FileEntry,
    JobEntry,
    Lineage,
    Manifest,
    NativeEntry,
    ObjectEntry,
    Summary,
    TensorEntry,
    is_native_name,
    is_plain_name,
    json_metrics,
    rank_manifest_name,
)

T = TypeVar("T")


def dump(manifest: Manifest) -> bytes:
    summary = manifest.summary
    document = {
        "step": summary.step,
        "epoch": summary.epoch,
        "mid_epoch": summary.mid_epoch,
        "reason": summary.reason,
        "created": summary.created,
        "launch": summary.launch,
        "metrics": json_metrics(summary.metrics),
        "config": summary.config,
        "lineage": summary.lineage and summary.lineage.export(),
        "world_size": manifest.world_size,
        "not_finite": manifest.not_finite,
        "unhealthy": manifest.unhealthy,
        "files": {
            name: {"size": f.size, "header_size": f.header_size, "header_hash": f.header_hash}
            for name, f in manifest.files.items()
        },
        **({"native": _dump_native(manifest.native)} if manifest.native else {}),
        **({"job": _dump_job(manifest.job)} if manifest.job else {}),
        **({"contents": manifest.contents} if manifest.contents else {}),
        "objects": dump_objects(manifest.objects),
        "ranks": manifest.ranks,
        "aliases": manifest.aliases,
        "tensors": dump_tensors(manifest.tensors),
    }
    return within_limit(seal(document, SHARDED_VERSION) if manifest.job else seal(document))


def dump_objects(objects: Mapping[str, ObjectEntry]) -> dict[str, Any]:
    return {name: {"kind": o.kind, "type": o.type, "tree": o.tree} for name, o in objects.items()}


def dump_tensors(tensors: Mapping[str, TensorEntry]) -> dict[str, Any]:
    return {
        name: {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "chunks": [
                {"file": file, "start": start, "origin": origin, "shape": shape, "hashes": hashes}
                for file, start, origin, shape, hashes in entry.chunks
            ],
            **({} if entry.split is None else {"split": entry.split}),
        }
        for name, entry in tensors.items()
    }


def within_limit(data: bytes) -> bytes:
    if len(data) > MAX_MANIFEST_BYTES:
        raise UnstorableError(
            f"the manifest would take {len(data):,} bytes, over the limit of "
            f"{MAX_MANIFEST_BYTES:,}. Keep bulk data in tensors or NumPy arrays"
        )
    return data


def _dump_native(file: NativeEntry) -> dict[str, Any]:
    return {"name": file.name, "size": file.size, "modified": file.modified, "hashes": file.hashes}


def _dump_job(job: JobEntry) -> dict[str, Any]:
    return {
        "size": job.size,
        "splits": job.splits,
        "differing": job.differing,
        "content": job.content,
        "parted": job.parted,
    }


@collector_paused()
def parse(data: bytes, where: str) -> Manifest:
    """Read a manifest, and check that all it says is consistent and stays inside its folder."""
    document = unseal(data, where)
    with validating(where):
        if len(document["tensors"]) + len(document["aliases"]) > MAX_TENSORS:
            raise ValueError(f"it lists over {MAX_TENSORS:,} tensors, which is the limit")
        manifest = _build(document)
        _check_names(manifest.files)
        _check_cover(manifest)
        if manifest.job is None:
            check_tiling(manifest.tensors, manifest.files)
        else:
            check_bounds(manifest.tensors, manifest.files)
        check_references(manifest)
    return manifest


def parse_summary(data: bytes, where: str) -> Summary:
    """Read only a manifest's summary, which is far faster than ``parse`` if it has many tensors."""
    document = unseal(data, where, before="objects")
    with validating(where):
        return _summary(document)


@contextmanager
def validating(where: str) -> Iterator[None]:
    """Report a malformed document inside the block as ``CorruptCheckpointError``."""
    try:
        yield
    except MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptCheckpointError(f"{where} is not a valid manifest: {cause[:300]}") from None


def parse_names(document: dict[str, Any]) -> tuple[dict[str, ObjectEntry], dict[str, str]]:
    """Return a document's objects and aliases."""
    objects = {
        name: ObjectEntry(as_type(o["kind"], str), as_type(o["type"], str), o["tree"])
        for name, o in document["objects"].items()
    }
    return objects, {name: as_type(first, str) for name, first in document["aliases"].items()}


def _summary(document: dict[str, Any]) -> Summary:
    config = document["config"]
    return Summary(
        step=as_count(document["step"]),
        epoch=as_count(document["epoch"]),
        mid_epoch=as_type(document["mid_epoch"], bool),
        reason=as_type(document["reason"], str),
        created=float(document["created"]),
        launch=as_count(document["launch"]),
        metrics={
            name: x if type(x) is int else float(x) for name, x in document["metrics"].items()
        },
        # Earlier releases stored secrets as they were given.
        config=None if config is None else plain_config(as_type(config, dict)),
        lineage=Lineage.parse(document.get("lineage")),
    )


def _build(document: dict[str, Any]) -> Manifest:
    unhealthy = document.get("unhealthy")
    objects, aliases = parse_names(document)
    return Manifest(
        summary=_summary(document),
        objects=objects,
        ranks=tuple(as_type(document["ranks"], list)),
        aliases=aliases,
        tensors=parse_tensors(document["tensors"]),
        files={
            name: FileEntry(as_count(f["size"]), as_count(f["header_size"]), str(f["header_hash"]))
            for name, f in document["files"].items()
        },
        not_finite=tuple(map(str, document["not_finite"])),
        native=_native(document["native"]) if "native" in document else None,
        job=_job(document["job"]) if "job" in document else None,
        contents={
            name: as_type(signature, str)
            for name, signature in document.get("contents", {}).items()
            if name in document["files"]
        },
        unhealthy=unhealthy and {name: as_type(x, str) for name, x in unhealthy.items()},
    )


def _native(entry: dict[str, Any]) -> NativeEntry:
    name, size, hashes = entry["name"], as_count(entry["size"]), tuple(entry["hashes"])
    if not is_native_name(name):
        raise ValueError(f"{name!r} is not the name of a checkpoint file")
    if len(hashes) != block_count(size):
        raise ValueError(f"{name} has the wrong number of hashes")
    return NativeEntry(name, size, as_count(entry["modified"]), hashes)


def _job(entry: dict[str, Any]) -> JobEntry:
    splits = tuple(
        tuple((as_count(rank), Box(*map(as_shape, box))) for rank, box in split)
        for split in entry["splits"]
    )
    differing, parted = (tuple(map(str, entry.get(key, ()))) for key in ("differing", "parted"))
    return JobEntry(as_count(entry["size"]), splits, differing, str(entry["content"]), parted)


def _check_cover(manifest: Manifest) -> None:
    job = manifest.job
    if job is not None:
        expected = map(rank_manifest_name, range(job.size))
        if not job.size or any(name not in manifest.files for name in expected):
            raise ValueError("a rank's own manifest is not listed")
        if any(rank >= job.size for split in job.splits for rank, _ in split):
            raise ValueError("a shard belongs to no rank")
    checked: set[tuple[int, tuple[int, ...]]] = set()
    for entry in manifest.tensors.values():
        if entry.split is None:
            if len(entry.chunks) == 1 and entry.chunks[0].shape == entry.shape:
                continue
            boxes = [chunk.box for chunk in entry.chunks]
        elif (entry.split, entry.shape) in checked:  # Each has as many boxes as there are ranks.
            continue
        else:
            checked.add((entry.split, entry.shape))
            boxes = [box for _, box in (job.splits if job else ())[entry.split]]
            if not is_grid(boxes, entry.shape):
                raise ValueError("a tensor's shards overlap, or lie outside it")
        if not boxes or sum(box.volume for box in boxes) != math.prod(entry.shape):
            raise ValueError("a tensor's chunks do not add up to it")


def _check_names(files: Mapping[str, FileEntry]) -> None:
    for name, file in files.items():
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is not a tensor file inside the checkpoint")
        if file.header_size > MAX_HEADER_BYTES + 8:
            raise ValueError(f"the header of {name} is over the limit of {MAX_HEADER_BYTES:,}")


def check_bounds(tensors: Mapping[str, TensorEntry], files: Mapping[str, FileEntry]) -> None:
    for entry in tensors.values():
        for chunk in entry.chunks:
            if chunk.start + byte_count(entry.dtype, chunk.shape) > files[chunk.file].size:
                raise ValueError(f"a chunk lies outside {chunk.file}")


def check_tiling(tensors: Mapping[str, TensorEntry], files: Mapping[str, FileEntry]) -> None:
    """Check that header and chunks tile each file, so that every byte has exactly one hash."""
    spans: dict[str, list[tuple[int, int]]] = {name: [] for name in files}
    for entry in tensors.values():
        for chunk in entry.chunks:
            spans[chunk.file].append((chunk.start, byte_count(entry.dtype, chunk.shape)))
    for name, file in files.items():
        at = file.header_size
        for start, size in [*sorted(spans[name]), (file.size, 0)]:
            if start != at:
                raise ValueError(f"the tensors of {name} overlap or leave a gap")
            at += size


def check_references(manifest: Manifest) -> None:
    seen: set[str] = set()
    tensors, aliases = manifest.tensors, manifest.aliases
    for tree in (*(entry.tree for entry in manifest.objects.values()), *manifest.ranks):
        for name in leaf_names(tree):
            if name in seen or aliases.get(name, name) not in tensors:
                raise ValueError(f"tensor {name!r} is used twice, or is not listed")
            seen.add(name)


def parse_tensors(entries: Mapping[str, Any]) -> dict[str, TensorEntry]:
    usual = _parse_whole(list(entries.values()))
    return dict(zip(entries, usual or map(parse_tensor, entries.values()), strict=True))


def _parse_whole(entries: list[Any]) -> list[TensorEntry] | None:
    """Parse single-chunk tensors quickly, a field at a time. Return None if any is unusual.

    Entries with the same dtype, shapes and number of hashes are all valid or all invalid, so only
    one of each kind gets the full check.
    """
    chunks = list(map(itemgetter("chunks"), entries))
    if set(map(len, chunks)) != {1} or set(map(len, entries)) != {3}:
        return None
    chunks = list(map(itemgetter(0), chunks))
    files, starts = (list(map(itemgetter(member), chunks)) for member in ("file", "start"))
    origins, shapes, hashes = (_tuples(chunks, member) for member in ("origin", "shape", "hashes"))
    dtypes, wholes = list(map(itemgetter("dtype"), entries)), _tuples(entries, "shape")
    numbers = chain(starts, *map(chain.from_iterable, (origins, shapes, wholes)))
    if set(map(type, numbers)) != {int} or set(map(type, files)) != {str}:
        return None
    for extreme in (min(starts), max(starts)):
        as_count(extreme)
    forms = zip(dtypes, wholes, origins, shapes, map(len, hashes), strict=True)
    for example in dict(zip(forms, entries, strict=True)).values():
        parse_tensor(example)
    # A named tuple's own constructor is written in Python, and takes twice as long.
    rows = zip(files, starts, origins, shapes, hashes, strict=True)
    lone = zip(map(tuple.__new__, repeat(Chunk), rows))
    return list(map(tuple.__new__, repeat(TensorEntry), zip(dtypes, wholes, lone, repeat(None))))


def _tuples(items: list[Any], member: str) -> list[tuple[Any, ...]]:
    return list(map(tuple, map(itemgetter(member), items)))


def parse_tensor(entry: dict[str, Any]) -> TensorEntry:
    dtype, shape = entry["dtype"], as_shape(entry["shape"])
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}")
    chunks = tuple(
        Chunk(
            as_type(chunk["file"], str),
            as_count(chunk["start"]),
            as_shape(chunk["origin"]),
            as_shape(chunk["shape"]),
            tuple(chunk["hashes"]),
        )
        for chunk in entry["chunks"]
    )
    for chunk in chunks:
        # A chunk with one axis may be a run of a flattened tensor.
        limits = (math.prod(shape),) if shape and len(chunk.shape) == 1 else shape
        if any(o + n > most for o, n, most in zip(chunk.origin, chunk.shape, limits, strict=True)):
            raise ValueError("a chunk lies outside its tensor")
        size, block = byte_count(dtype, chunk.shape), block_size(chunk.shape, shape)
        if len(chunk.hashes) != block_count(size, block):
            raise ValueError("a chunk has the wrong number of hashes")
    return TensorEntry(dtype, shape, chunks, as_count(entry["split"]) if "split" in entry else None)


def as_type(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected a {kind.__name__}, but found a {type(value).__name__}")
    return value


def as_count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a count, but found {value!r}")
    return value


def as_shape(value: list[Any]) -> tuple[int, ...]:
    if len(value) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has over {MAX_DIMENSIONS} dimensions")
    shape = tuple(map(as_count, value))
    if math.prod(n or 1 for n in shape) >= 2**58:
        raise ValueError(f"no tensor has the shape {shape}")
    return shape
