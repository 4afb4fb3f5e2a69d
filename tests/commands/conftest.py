"""Run the commands in the test's process."""

import sys
from typing import NamedTuple

import pytest

from orarl import main as training


class CommandResult(NamedTuple):
    """How a command ended."""

    code: int
    stdout: str
    stderr: str

    def succeeded(self):
        """Assert that the command exited with 0, and return this result."""
        assert self.code == 0, self.stderr
        return self

    def refused(self, *named):
        """Assert that the command refused its input in one message that names each of these."""
        assert self.code == 2, self.stderr
        assert self.stderr.count("Error:") == 1
        assert "Traceback" not in self.stderr
        message = self.stderr.partition("Error:")[2]
        for text in named:
            assert str(text) in message


@pytest.fixture
def script_command(monkeypatch, tmp_path, capsys):
    """Run a command's module with these arguments, in this process and in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["orarl", *map(str, arguments)])
        code = 0
        try:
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
