"""Launching one run again and again, on nodes that have a directory each."""

import signal
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.commands import keepstep
from tests.support.jobs import launch, results, told
from tests.support.node_jobs import on_nodes, stir
from tests.support.runs import steps_in

STEPS = 8


@cache
def unbroken(size):
    return results(launch(stir, size, options=dict(steps=STEPS, waits=False)))


@dataclass
class Cluster:
    root: Path
    mirror: object

    def launch(self, nodes, script=stir, kill=None, settings=(), **options):
        options = dict(steps=STEPS) | options if script is stir else options
        options |= dict(script=script, nodes=nodes)
        settings = dict(mirror=self.mirror) | dict(settings)
        end_on = kill[:1] if kill else ()
        ranks = launch(on_nodes, len(nodes), self.root, options, kill, end_on, **settings)
        print(nodes, *told(ranks, "warning"), *(x[-700:] for x in told(ranks, "error")), sep="\n")
        return ranks

    def kill_at(self, nodes, step, **options):
        """Leave ``step`` in the nodes' directories, and the mirror as it is."""
        ranks = self.launch(nodes, kill=(1, ("step", step)), uploads=False, **options)
        assert ranks[1].code == -signal.SIGKILL, told(ranks, "error")

    def get_ahead(self, nodes):
        """Leave step 2 in the mirror, and step 5 on the nodes."""
        results(self.launch(nodes, steps=2))
        self.kill_at(nodes, 5)
        assert steps_in(self.mirror)[-1] == 2

    def finish(self, nodes, **options):
        """Return the step that the job resumes at. It must end as an unbroken job does."""
        self.ranks = ranks = self.launch(nodes, **options)
        assert results(ranks) == unbroken(len(nodes))
        assert steps_in(self.mirror)[-1] == STEPS and keepstep("verify", self.mirror).code == 0
        (step,) = {step for step, _ in told(ranks, "resumed")}
        return step

    def files(self, node, step):
        return {each.name for each in self.root.glob(f"{node}/step-{step:09d}/*")}
