"""The constants that tests change, so that they need neither minutes nor gigabytes."""

from contextlib import ExitStack, contextmanager
from importlib import import_module

from tests.support.internals.patching import setting

CONSTANTS = {
    "bytes_worth_pinning": "keepstep.torch.copy.pinning._WORTH_PINNING",
    "draw_log_fingerprints": "keepstep.loop.draw_log._FINGERPRINTS_KEPT",
    "draw_log_notes": "keepstep.loop.draw_log.NOTES_KEPT",
    "first_save_retry": "keepstep.engine.saver._FIRST_RETRY",
    "first_upload_retry": "keepstep.tiers.mirror.uploader.FIRST_RETRY",
    "gpu_restore_buffer": "keepstep.torch.copy.to_gpu._BUFFER",
    "largest_manifest": "keepstep.format.manifest_json.MAX_MANIFEST_BYTES",
    "largest_store_copy": "keepstep.storage.object_store.store._LARGEST_COPY",
    "largest_unchanged_file": "keepstep.snapshot.unchanged._LARGEST_FILE",
    "listed_per_save": "keepstep.rundir.prune._LISTED_PER_SAVE",
    "lock_renewal": "keepstep.storage.lock._RENEWAL",
    "lock_silence": "keepstep.storage.lock._SILENCE",
    "lock_silence_if_locked": "keepstep.storage.lock._SILENCE_IF_LOCKED",
    "longest_heartbeat": "keepstep.history.heartbeat._LONGEST",
    "mindspore_patience": "keepstep.mindspore.ranks._PATIENCE",
    "mirror_patience": "keepstep.tiers.mirror.mirror.PATIENCE",
    "most_tensors_read": "keepstep.format.manifest_json.MAX_TENSORS",
    "most_tensors_written": "keepstep.format.leaves.MAX_TENSORS",
    "prefault_slows_steps_from": "keepstep.engine.saver._SLOWS_STEPS_FROM",
    "seconds_between_polls": "keepstep.distributed.step_sync._SECONDS_BETWEEN_POLLS",
    "seconds_between_progress_lines": "keepstep.cli.progress._SECONDS_BETWEEN_LINES",
    "shortest_heartbeat": "keepstep.history.heartbeat._SHORTEST",
    "smallest_linked_file": "keepstep.snapshot.files.SMALLEST",
    "smallest_mapped_pth": "keepstep.torch.loading.pth._MAP_FROM",
    "store_patience": "keepstep.storage.object_store.retries.PATIENCE",
    "store_silence": "keepstep.storage.object_store.retries.SILENCE",
    "upload_wait_when_stopping": "keepstep.engine.locked_run._WAIT_WHEN_STOPPING",
    "uses_per_remote_scrub": "keepstep.rundir.dedup._USES_PER_REMOTE_SCRUB",
    "uses_per_scrub": "keepstep.rundir.dedup._USES_PER_SCRUB",
    "watchdog_looks": "keepstep.distributed.watchdog._CHECKS",
    "watchdog_patience": "keepstep.distributed.watchdog.PATIENCE",
}
"""Each in the module that reads it, which need not be the one that defines it."""


@contextmanager
def tuned(**values):
    """For example, ``with tuned(first_save_retry=0, uses_per_scrub=2):``."""
    with ExitStack() as changes:
        for name, value in values.items():
            module, _, constant = CONSTANTS[name].rpartition(".")
            changes.enter_context(setting(import_module(module), constant, value))
        yield
