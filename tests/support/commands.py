import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import pytest

from keepstep.cli import main


@dataclass
class Output:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def keepstep(*arguments):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    argv = mock.patch("sys.argv", ["keepstep", *map(str, arguments)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as caught:
        main()
    return Output(caught.value.code, out.getvalue(), err.getvalue())
