"""``make gpu``: exact resumes, the tests of transfers, and the benchmark, on this machine's GPU."""

import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

NEEDED = ("numpy", "xxhash", "safetensors", "pytest", "lightning", "transformers", "accelerate")
VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
TESTS = "tests/torch/gpu/test_cuda.py", "tests/torch/test_accelerator.py"
MOST_AT_ONCE = 6
"""Each process takes about half a gigabyte of the GPU, and a check has up to two."""


def what_is_lacking():
    if importlib.util.find_spec("torch") is None:
        return "it has no torch. Name one that has: make gpu PYTHON=/path/to/python"
    import torch

    if not torch.cuda.is_available():
        return f"its torch {torch.__version__} finds no CUDA device"
    if missing := " ".join(name for name in NEEDED if importlib.util.find_spec(name) is None):
        return f"it lacks some packages. Run: {sys.executable} -m pip install {missing}"
    return None


def run_checks(checks, device):
    """Returns the names of those that have failed."""
    from tests.gpu.checks import NotPossible
    from tests.support import processes

    def passes(name):
        began, verdict, details = time.monotonic(), "ok", ""
        with tempfile.TemporaryDirectory() as folder:
            try:
                checks[name](device, Path(folder))
            except NotPossible as reason:
                verdict, details = "not run", f": {reason}"
            except Exception:
                verdict, details = "FAILED", f"\n{traceback.format_exc()}"
        print(f"  {verdict:<8}{name} ({time.monotonic() - began:.0f} s){details}", flush=True)
        return verdict != "FAILED"

    at_once = max(2, min(MOST_AT_ONCE, len(os.sched_getaffinity(0)) // 2))
    # A forked process cannot use CUDA if any import in its parent has asked for a device.
    spawning = mock.patch.object(processes, "_context", multiprocessing.get_context("spawn"))
    with spawning, mock.patch.dict(os.environ, VARIABLES), ThreadPoolExecutor(at_once) as pool:
        return [name for name, ok in zip(checks, pool.map(passes, checks), strict=True) if not ok]


def main():
    if lack := what_is_lacking():
        sys.exit(f"make gpu cannot run with {sys.executable}: {lack}")
    import torch

    from tests.gpu import stacks
    from tests.gpu.checks import CHECKS

    began = time.monotonic()
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}\n\nExact resumes",
        flush=True,
    )
    failed = run_checks(CHECKS | stacks.CHECKS, "cuda")
    commands = {
        "the tests of transfers": ["pytest", "-q", "--noconftest", *TESTS],
        "the benchmark": ["benchmarks.gpu"],
    }
    for name, command in commands.items():
        print(f"\n{name.capitalize()}", flush=True)
        if subprocess.run([sys.executable, "-m", *command], check=False).returncode:
            failed.append(name)
    print(f"\nThat took {time.monotonic() - began:.0f} s.")
    sys.exit(f"FAILED: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
