"""Starting a launch: the one entry point of every front end."""

from __future__ import annotations

import os

from keepstep.engine.colab_drive import adapt_to_drive
from keepstep.engine.coordinators.base import Coordinator, Solo
from keepstep.engine.frontend import Frontend
from keepstep.engine.launch import Launch
from keepstep.engine.memory_directory import warn_if_volatile
from keepstep.engine.settings import Settings
from keepstep.storage.base import Storage
from keepstep.system.clock import Clock

DRILL_VARIABLE = "KEEPSTEP_DRILL"
"""Names the file with the instructions of ``keepstep drill``, in a script that it has started."""


def start_launch(
    storage: Storage,
    settings: Settings,
    clock: Clock,
    frontend: Frontend,
    coordinator: Coordinator | None = None,
) -> Launch:
    """Lock the run, and restore its checkpoint through ``frontend`` if it has one.

    Under ``keepstep drill``, the launch uses a scratch folder in place of ``storage``.
    """
    settings, coordinator = adapt_to_drive(storage, settings, clock), coordinator or Solo()
    if orders := os.environ.get(DRILL_VARIABLE):
        from keepstep.drill.agent.launch import start_drilled

        return start_drilled(orders, storage, settings, clock, frontend, coordinator)
    warn_if_volatile(storage, settings)
    return Launch(storage, settings, clock, frontend, coordinator)
