"""Whole programs: two workers under ``msrun``, and the example."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from keepstep import checkpoints
from tests.support.commands import keepstep
from tests.support.mindspore_server import ROOT, environment


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_workers_save_stop_and_resume_at_the_same_steps(tmp_path):
    tools = Path(sys.executable).parent
    command = [
        *(tools / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True"),
        *("--master_addr=127.0.0.1", f"--master_port={free_port()}", "--cluster_time_out=120"),
        *(ROOT / "tests/support/mindspore_workers.py", tmp_path),
    ]
    quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    variables = {**environment(), "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, **quiet) as msrun:
        try:
            msrun.wait(300)
        finally:
            msrun.send_signal(signal.SIGINT)  # On this it ends the processes that it started.
    logs = "\n".join(log.read_text()[-3000:] for log in tmp_path.glob("worker_*.log"))
    assert msrun.returncode == 0, logs
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2))

    # Only the second was signalled, and only the second then lost its newest file.
    assert first["stopped"] == second["stopped"] == [143, 13, 13]
    assert first["resumed"] == second["resumed"] == 12 and first["exact"] and second["exact"]

    assert first["share"] and sorted(first["share"] + second["share"]) == sorted(first["all"])

    # Their clocks disagree on what a save costs.
    assert first["saves"] == second["saves"] == [1, 5, 9, 13, 17, 20]
    names = sorted(checkpoint.path.name for checkpoint in checkpoints(tmp_path / "shared"))
    assert names == ["p-2_10.ckpt", "p_rank1-2_10.ckpt"]
    assert keepstep("verify", tmp_path / "shared").code == 0


def test_the_example_learns_and_a_second_run_finds_it_finished(tmp_path):
    def run():
        command = [sys.executable, ROOT / "examples/mindspore_classifier.py"]
        options = dict(cwd=tmp_path, env=environment(), capture_output=True, text=True)
        done = subprocess.run(command, **options)
        assert done.returncode == 0, done.stderr
        return done

    first, second = run(), run()
    assert float(first.stdout.split()[-1]) > 0.9 and first.stdout == second.stdout
    assert "keepstep:" not in first.stderr and "where the run had finished" in second.stderr
    assert os.listdir(tmp_path) == ["runs"]
