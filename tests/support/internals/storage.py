"""The storages that keepstep opens from a path or a URL, their locks, and the mirror."""

from contextlib import ExitStack, contextmanager

from keepstep.rundir import commit
from keepstep.storage import lock
from keepstep.storage.local import LocalStorage
from keepstep.storage.object_store import store
from keepstep.storage.object_store.store import ObjectStorage
from keepstep.system import files, pages
from keepstep.tiers.mirror import fetch, index
from keepstep.tiers.mirror.index import MirrorIndex
from keepstep.tiers.mirror.uploader import Uploader
from tests.support.internals.patching import after, before, noting, replacing, returning, wrapping


def folder_calls(**wrappers):
    """Each keyword names a method of the storage. Its calls go to ``wrapper(real, storage, ...)``.

    This is for ``Run``, ``save`` and the commands, which take a path. Give others a subclass.
    """
    return _wrapping_each(LocalStorage, wrappers)


def store_calls(**wrappers):
    """As ``folder_calls``, for object stores."""
    return _wrapping_each(ObjectStorage, wrappers)


@contextmanager
def _wrapping_each(kind, wrappers):
    with ExitStack() as changes:
        for name, wrapper in wrappers.items():
            changes.enter_context(wrapping(kind, getattr(kind, name), wrapper))
        yield


def read_sizes():
    """Yields a list of the sizes of the reads from local files."""
    return noting(files.OpenFile, files.OpenFile.read_into, lambda file, start, into: len(into))


def cold_files():
    """No file is taken to be in the page cache."""
    return returning(pages, pages.is_cached, False)


@contextmanager
def pretended_direct_io():
    """Each switch of ``O_DIRECT`` succeeds, and does nothing. Yields them: True for on."""
    with (
        returning(files, files._set_direct, True),
        noting(files, files._set_direct, lambda descriptor, is_on: is_on) as switches,
    ):
        yield switches


def failed_saves_left_in_place():
    """As in an outage, when nothing can be undone."""
    return returning(commit, commit.abandon, None)


def on_machine(name):
    """As the lock of a folder sees it."""
    return returning(lock, lock.machine_id, name)


def taking_lock_holders_for_dead():
    return returning(lock.FolderLock, lock.FolderLock._is_renewed, False)


def stores_that_hide_changes():
    """An object keeps its ETag when it is overwritten."""
    return wrapping(ObjectStorage, ObjectStorage._head, lambda head, *a: (head(*a)[0], "unchanged"))


def forbidding_store_requests():
    def fail(*args, **kwargs):
        raise AssertionError("nothing is to be asked of the store")

    return replacing(store, store.client_for, fail)


@contextmanager
def google_token_requests(wrapper):
    """They go to ``wrapper(send, url, ...)``."""
    from keepstep.storage.object_store import gcp

    send = gcp.Request()
    with returning(gcp, gcp.Request, lambda *args, **kwargs: wrapper(send, *args, **kwargs)):
        yield


def no_uploads():
    """The thread that fills the mirror is never started."""
    return returning(Uploader, Uploader.start, None)


def before_each_upload(action):
    """``action`` gets the name of the checkpoint's folder."""
    return before(MirrorIndex, MirrorIndex.upload, lambda mirror, folder, *rest: action(folder))


def after_each_mirror_prune(action):
    """``action`` gets the steps that the mirror has. A prune follows each upload."""

    def tell(mirror):
        action([each.step for each in mirror.held.values()])

    return after(MirrorIndex, MirrorIndex.prune, tell)


def before_each_fetch(action):
    return before(fetch, fetch.transfer, lambda *args: action())


def before_each_mirror_manifest_is_read(action):
    return before(index, index.read_manifest, lambda *args: action())


def before_waiting_for_the_mirror(action):
    return before(Uploader, Uploader.drain, lambda *_: action())
