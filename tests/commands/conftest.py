import sys

import pytest

from orarl import main
from orarl.cli import run_command


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Run a command in this process; return its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, module=main):
        monkeypatch.setattr(sys, "argv", ["orarl", *arguments])
        try:
            run_command(module.job, module.__doc__, train=module is main)
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.fixture
def script_command(monkeypatch, tmp_path, capsys):
    """The same, for a command that has a `main` of its own."""
    monkeypatch.chdir(tmp_path)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["orarl", *map(str, arguments)])
        try:
            module.main()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
