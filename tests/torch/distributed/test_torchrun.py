"""The real launcher, with the docs' own command, and a worker killed at a random moment."""

import os
import random
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
from torch import distributed

from keepstep.history import records
from keepstep.storage.local import LocalStorage
from keepstep.torch import load
from tests.support.exactness import bits
from tests.support.jobs import launch, results
from tests.support.ports import free_port

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/fsdp.py"


def unbroken(rank, script):
    sys.argv = [script, str(rank.directory)]
    with mock.patch.object(distributed, "init_process_group"):
        runpy.run_path(str(script), run_name="__main__")


def documented_command():
    page = (ROOT / "docs/how-to/several-gpus.md").read_text()
    block = re.search(r"```sh\n(.*?)```", page, re.DOTALL)
    export, command = map(shlex.split, block[1].splitlines())
    assert command[0] == "torchrun" and command[-2] == "examples/fsdp.py"
    return dict([export[1].split("=")]), command[1:-2]


def workers_of(agent):
    tasks = Path(f"/proc/{agent.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


def run_with_kills(script, directory, size, kills):
    variables, options = documented_command()
    options[options.index("--nproc-per-node") + 1] = str(size)
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    environment = {**os.environ, **variables, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    chance, lines = random.Random(size), []
    with subprocess.Popen(
        [*command, script, directory],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as agent:
        try:
            for line in agent.stdout:
                lines.append(line)
                if kills and line.startswith(f"epoch {kills[0]}:"):
                    kills = kills[1:]
                    os.kill(chance.choice(workers_of(agent)), signal.SIGKILL)
        except BaseException:
            for pid in [*workers_of(agent), agent.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
    assert agent.returncode == 0 and not kills, "".join(lines)
    return "".join(lines)


def assert_exact_under_torchrun(script, folder, size, kills):
    results(launch(unbroken, size, folder / "unbroken", dict(script=script)))
    output = run_with_kills(script, folder / "killed", size, kills)
    assert output.count("keepstep: resumed at step") == len(kills), output
    assert bits(load(folder / "killed")) == bits(load(folder / "unbroken"))
    assert float(re.search(r"epoch 5: loss (\S+)", output)[1]) < 1
    storage = LocalStorage(folder / "killed")
    assert records.read_record(storage, len(kills) + 1).past.failure_count == len(kills)


@pytest.mark.early
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_the_fsdp_example_survives_a_killed_worker(tmp_path):
    assert_exact_under_torchrun(EXAMPLE, tmp_path, 2, kills=[2])


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_ddp_on_three_ranks_survives_killed_workers(tmp_path):
    sharding = "for module in (model[0], model[3], model):\n    fully_shard(module, mesh=mesh)\n"
    assert sharding in EXAMPLE.read_text()
    code = EXAMPLE.read_text().replace(
        sharding, "model = nn.parallel.DistributedDataParallel(model)\n"
    )
    (script := tmp_path / "ddp.py").write_text(code)
    assert_exact_under_torchrun(script, tmp_path, 3, kills=[1, 3])


def start_agent(script, directory, ranks, port, output):
    """One of two agents, as on a node of its own."""
    options = [f"--nproc-per-node={ranks}", "--nnodes=2", "--max-restarts=9", "--rdzv-backend=c10d"]
    options += [f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test", "--local-addr=127.0.0.1"]
    variables = {**documented_command()[0], "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, directory]
    return subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)


def end_agent(agent):
    if agent.poll() is None:
        for pid in [*workers_of(agent), agent.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    agent.wait()


def run_on_two_nodes(script, root, ranks, faults):
    """``faults`` has, by epoch, the node that is hit, and whether it loses its folder too."""
    port, (reading, writing), lines, faults = free_port(), os.pipe(), [], dict(faults)
    with ExitStack() as closing:
        agents = {node: start_agent(script, root / node, ranks, port, writing) for node in "ab"}
        for agent in agents.values():
            closing.callback(end_agent, agent)
        os.close(writing)
        for line in closing.enter_context(open(reading)):
            lines.append(line)
            if (epoch := re.match(r"epoch (\d):", line)) and int(epoch[1]) in faults:
                node, loses_folder = faults.pop(int(epoch[1]))
                for pid in workers_of(agents[node])[0 if loses_folder else -1 :]:
                    os.kill(pid, signal.SIGKILL)
                if loses_folder:
                    shutil.rmtree(shutil.move(root / node, root / "lost"))
        assert [agent.wait() for agent in agents.values()] == [0, 0] and not faults, "".join(lines)
    return "".join(lines)


@pytest.mark.early
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.parametrize(
    ("place", "ranks", "faults"),
    [
        pytest.param("memory", 1, {2: ("b", True)}, id="memory"),
        pytest.param(
            "tmp_path", 2, {1: ("a", False), 3: ("a", True)}, id="disks", marks=pytest.mark.long
        ),
    ],
)
def test_two_agents_with_their_own_directories_survive_a_lost_node(
    request, tmp_path, place, ranks, faults
):
    state, mirror = "dict(model=model, optimizer=optimizer)", tmp_path / "mirror"
    code = EXAMPLE.read_text().replace(state, f"{state}, mirror='{mirror}', every=Every(steps=5)")
    (script := tmp_path / "nodes.py").write_text(f"from keepstep import Every\n{code}")
    results(launch(unbroken, 2 * ranks, tmp_path / "unbroken", dict(script=EXAMPLE)))
    output = run_on_two_nodes(script, request.getfixturevalue(place) / "nodes", ranks, faults)
    assert output.count("keepstep: resumed at step") == len(faults), output
    assert output.count("keepstep: fetching step") == 1, output
    assert bits(load(mirror)) == bits(load(tmp_path / "unbroken"))
