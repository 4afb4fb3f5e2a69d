import sys
from typing import NamedTuple

import pytest

from orarl import main as training
from orarl.cli import run_command


class CommandResult(NamedTuple):
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def script_command(monkeypatch, tmp_path, capsys):
    """Run a command's module with these arguments, in this process and in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["orarl", *map(str, arguments)])
        code = 0
        try:
            if not hasattr(module, "main"):  # TEMPORARY
                run_command(module.job, module.__doc__)
            else:
                module.main()
        except SystemExit as stop:
            code = stop.code
        captured = capsys.readouterr()
        return CommandResult(code, captured.out, captured.err)

    return run


@pytest.fixture
def command(script_command):
    """Run the training command in the same way."""
    return lambda *arguments: script_command(training, *arguments)
