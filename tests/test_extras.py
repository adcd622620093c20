import subprocess
import sys

import pytest


@pytest.mark.parametrize("framework", ["torch", "lightning", "transformers", "mindspore"])
def test_an_adapter_without_its_framework_names_the_pip_command(framework):
    hidden = f"sys.modules.update({framework}=None, pytorch_lightning=None)"
    command = [sys.executable, "-c", f"import sys; {hidden}; import keepstep.{framework}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert f'run pip install ".[{framework}]" in a clone' in done.stderr.splitlines()[-1]
