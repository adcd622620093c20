"""Jobs that run out of time on a real node, and must end as if they had not."""

import re
from pathlib import Path

from keepstep import checkpoints
from keepstep.history import records as history
from keepstep.storage.local import LocalStorage
from keepstep.torch import load
from tests.slurm.node import Job
from tests.support.exactness import bits

ROOT = Path(__file__).parents[2]

# A job's first launch creeps, so that it cannot end before its time does.
_CREEP = 'time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ or "HURRY" in os.environ else 1)'

_LIGHTNING = f"""\
import os, sys, time
import lightning, torch
from keepstep.lightning import attach

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        {_CREEP}
        return self.layer(batch + torch.randn(4)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
    enable_checkpointing=False, enable_progress_bar=False,
)
is_first = "SLURM_RESTART_COUNT" not in os.environ
attach(trainer, "run", deadline=sys.argv[1] if sys.argv[1:] and is_first else "auto")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 4), shuffle=True))
"""


def _edited(text, old, new):
    assert text.count(old) == 1, f"{old!r} is not there exactly once"
    return text.replace(old, new)


def _documented(heading):
    page = (ROOT / "docs/how-to/clusters.md").read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]


def _run_out_of_time(job, run):
    """The limit is cut to the three minutes at which Slurm warns, and is whole again next time."""
    job.wait_for(lambda: run.exists() and checkpoints(run), "a first checkpoint")
    job.set_time_limit("3:30")
    job.wait_for(lambda: job["Restarts"] == "1", "a requeue")
    job.set_time_limit("4:00:00")


def _judge(job, run, unbroken, cause):
    job.wait_for_end()
    (stopped,) = re.findall(rf"stopping for {cause}; step (\d+) is saved", job.output)
    assert re.findall(r"resumed at step (\d+)", job.output) == [stopped], job.output
    storage = LocalStorage(run)
    records = [history.read_record(storage, number) for number in history.launch_numbers(storage)]
    assert [record.ended for record in records] == ["preempted", "finished"], job.output
    assert job["Restarts"] == "1" and records[1].past.failure_count == 0
    assert bits(unbroken) == bits(_result(run)), "it differs from a job that was not interrupted"
    return f"{cause} at step {stopped}, one requeue, and exact at step {records[1].step}"


def _result(run):
    state = load(run)
    return {name: state[name] for name in state if name.startswith(("model", "optimizer"))}


def _unbroken(folder, run, script, program, *options):
    (folder := folder / "unbroken").mkdir()
    (folder / "train.py").write_text(program)
    Job(folder, script, "--export=ALL,HURRY=1", *options).wait_for_end()
    result = _result(folder / run)
    assert result, "there is nothing to compare"
    return result


def documented_script(folder):
    """All that differs from the page is the number of nodes and of ranks."""
    script = _edited(_documented("SLURM"), "--nproc-per-node 8", "--nproc-per-node 2")
    program = _edited((ROOT / "examples/fsdp.py").read_text(), "import sys\n", "import sys, time\n")
    program = _edited(program, "optimizer.zero_grad()", f"{_CREEP}; optimizer.zero_grad()")
    program = _edited(program, "optimizer=optimizer))", "optimizer=optimizer), deadline=None)")
    unbroken = _unbroken(folder, "runs/fsdp", script, program, "--nodes=1")
    (folder / "train.py").write_text(program)
    _run_out_of_time(job := Job(folder, script, "--nodes=1"), folder / "runs/fsdp")
    return _judge(job, folder / "runs/fsdp", unbroken, "SIGTERM")


def lightning(folder):
    """Once with Slurm's signal, and once with a deadline that comes before it."""
    script = _documented("SLURM with Lightning")
    options = "--nodes=1", "--ntasks-per-node=2"
    unbroken, said = _unbroken(folder, "run", script, _LIGHTNING, *options), []
    for cause, arguments in (("SIGUSR1", ""), ("the deadline", " 10s")):
        (here := folder / cause).mkdir()
        (here / "train.py").write_text(_LIGHTNING)
        job = Job(here, _edited(script, "train.py", "train.py" + arguments), *options)
        if not arguments:
            _run_out_of_time(job, here / "run")
        said.append(_judge(job, here / "run", unbroken, cause))
    return "; ".join(said)
