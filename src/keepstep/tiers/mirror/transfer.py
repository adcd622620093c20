"""Copies one checkpoint from one storage to another, and verifies it before the commit."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator

from keepstep.errors import CorruptCheckpointError
from keepstep.rundir import catalog, commit, replicas
from keepstep.rundir.dedup import EarlierFiles, FilePlacer
from keepstep.rundir.ranges import FallbackFiles, Range, read_ranges
from keepstep.rundir.reader import CheckpointReader, manifest_text
from keepstep.storage.base import Storage, join
from keepstep.storage.reads import read_pieces
from keepstep.tiers.nodes.copying import copy_by_shares
from keepstep.tiers.nodes.storage import NodeStorage
from keepstep.tiers.parallel import in_parallel


def transfer(
    reader: CheckpointReader,
    target: Storage,
    progress: Callable[[int], None] = lambda size: None,
    reuse: tuple[FilePlacer, EarlierFiles] | None = None,
) -> str:
    """Commit a copy of a checkpoint in a new folder of ``target``, and return that folder.

    Damage raises, and is never committed. ``progress`` is called with the size of each piece before
    it is written, and may raise to cancel the copy. ``reuse`` lists files that ``target`` has
    already.
    """
    try:
        return _transfer(reader, target, progress, reuse)
    except CorruptCheckpointError:
        repaired = replicas.open_to_resume(reader.storage, reader.folder)
        repaired.verify()
        if not repaired.fallbacks.found:
            raise
    # The files that are sent must be those that are verified, so no more copies are looked for.
    reader.fallbacks.found.update(repaired.fallbacks.found)
    return _transfer(reader, target, progress, reuse)


def _transfer(
    reader: CheckpointReader,
    target: Storage,
    progress: Callable[[int], None],
    reuse: tuple[FilePlacer, EarlierFiles] | None,
) -> str:
    files, contents = reader.manifest.files, reader.manifest.contents
    text = manifest_text(reader.storage, reader.folder)
    folder = catalog.new_folder(target, reader.manifest.summary.step)
    placer, earlier = reuse or (FilePlacer(target), {})
    known = {name: earlier[key] for name, key in contents.items() if key in earlier}
    linked: set[str] = set()
    failures: list[BaseException] = []

    def link(file: tuple[str, list[Range]]) -> None:
        name, ranges = file
        progress(0)
        if name in known and placer.link(join(folder, name), ranges, known[name]):
            linked.add(name)
            progress(files[name].size)

    def pieces(name: str) -> Iterator[memoryview]:
        try:
            for piece in read_pieces(*reader.location(name), files[name].size):
                if failures:
                    raise failures[0]
                progress(len(piece))
                yield piece
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{reader.where}/{name} is missing") from None

    def send(name: str) -> None:
        target.receive(join(folder, name), pieces(name), files[name].size)

    with commit.undone_on_failure(target, folder, is_new=True):
        commit.mark_pending(target, folder, {"files": list(files)})
        nodes = target if isinstance(target, NodeStorage) else reader.storage
        if isinstance(nodes, NodeStorage):
            copy_by_shares(nodes, reader, folder, known, progress)
        else:
            if known:
                in_parallel(link, reader.file_ranges(), failures)
            in_parallel(send, (name for name in files if name not in linked), failures)
            _verify(reader, target, folder, linked)
            for name in contents.keys() - linked:
                placer.mark_verified(join(folder, name))
        commit.publish_manifest(target, folder, text)
    return folder


def _verify(
    reader: CheckpointReader, target: Storage, folder: str, linked: Collection[str]
) -> None:
    """Verify the copy. To spare a download, verify the original if ``target`` is remote.

    Any damage that was sent is still in the original.
    """
    if target.has_high_latency:
        _verify_sent(reader, linked)
        return
    copied = copy.copy(reader)
    copied.storage, copied.fallbacks = target, FallbackFiles()
    copied.moved_to(folder)
    try:
        _verify_sent(copied, linked)
    except CorruptCheckpointError as error:
        _verify_sent(reader, linked)  # Raises for the original, if that is what is damaged.
        raise OSError(f"the copy differs from the original: {error}") from None


def _verify_sent(reader: CheckpointReader, linked: Collection[str]) -> None:
    if not linked:
        reader.verify()
        return
    reader.check_files()
    for name, ranges in reader.file_ranges():
        if name not in linked:
            read_ranges(reader.with_file, {name: ranges})
