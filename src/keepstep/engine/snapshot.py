"""A checkpoint that is still in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from keepstep.engine.arena import Image
from keepstep.format.dtypes import is_finite
from keepstep.format.encode import Node
from keepstep.format.hashing import block_digests, digest
from keepstep.format.leaves import Leaves
from keepstep.format.manifest import Chunk, FileEntry, Manifest, ObjectEntry, Summary, TensorEntry


@dataclass(frozen=True)
class Encoded:
    """A state as trees and leaves. The leaves still point at live memory."""

    objects: Mapping[str, ObjectEntry]
    ranks: tuple[Node, ...]
    leaves: Leaves


@dataclass(frozen=True)
class Snapshot:
    summary: Summary
    objects: Mapping[str, ObjectEntry]
    ranks: tuple[Node, ...]
    aliases: Mapping[str, str]
    images: Sequence[Image]

    @classmethod
    def of(cls, summary: Summary, encoded: Encoded, images: Sequence[Image]) -> Snapshot:
        return cls(summary, encoded.objects, encoded.ranks, encoded.leaves.aliases, images)

    def manifest(self, file_names: Sequence[str]) -> Manifest:
        """Hash the images, and look for parameters that are not finite."""
        tensors: dict[str, TensorEntry] = {}
        files: dict[str, FileEntry] = {}
        not_finite: list[str] = []
        for image, file in zip(self.images, file_names, strict=True):
            layout = image.layout
            files[file] = FileEntry(layout.size, len(layout.header), digest(layout.header))
            members = zip(layout.specs, layout.spans, image.is_parameter, strict=True)
            for (key, dtype, shape), (start, stop), is_parameter in members:
                name, data = f"{image.stem}/{key}", image.memory[start:stop]
                chunk = Chunk(file, start, (0,) * len(shape), shape, block_digests(data))
                tensors[name] = TensorEntry(dtype, shape, (chunk,))
                if is_parameter and not is_finite(dtype, data):
                    not_finite.append(name)
        return Manifest(
            self.summary, self.objects, self.ranks, self.aliases, tensors, files, tuple(not_finite)
        )
