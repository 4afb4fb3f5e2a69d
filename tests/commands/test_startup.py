"""A command that needs no model answers at once. That is tested by what it imports, as a time would vary."""

import os
import shutil
import subprocess
import sys

import pytest

from orarl.__main__ import COMMANDS
from tests.helpers.runs import ROOT

HEAVY_EXIT_CODE = 99
# Runs a command as `python -m` does, but ends the process as soon as it starts to import a heavy library.
GUARDED_RUN = f"""
import os, runpy, sys, traceback

class Guard:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "transformers", "verl"):
            print("Importing", name, file=sys.stderr)
            traceback.print_stack()
            sys.stderr.flush()
            os._exit({HEAVY_EXIT_CODE})

sys.meta_path.insert(0, Guard())
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def run_guarded(tmp_path):
    def run(name, *arguments):
        return subprocess.run(
            [sys.executable, "-c", GUARDED_RUN, "orarl", name, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_no_heavy_library(run_guarded, name):
    result = run_guarded(name, "--help")
    assert result.returncode == 0, result.stderr
    assert f"orarl {name}" in result.stdout


@pytest.mark.parametrize("words", ["train", "compare", "evaluate", "fetch", "predict model in.csv out.csv"])
def test_a_mistyped_key_imports_no_heavy_library(run_guarded, words):
    result = run_guarded(*words.split(), "trainer.step=5")
    assert result.returncode == 2, result.stderr
    assert "trainer.steps" in result.stderr


def test_the_report_imports_no_heavy_library(run_guarded, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_2/run", tmp_path / "run")
    result = run_guarded("report", "run")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "run" / "report.html").is_file()


def test_training_names_its_model_before_it_imports_a_heavy_library(run_guarded, base, model_dir):
    result = run_guarded("train", *base)
    assert result.returncode == HEAVY_EXIT_CODE
    printed_before, _, _ = result.stderr.partition("Importing")
    assert str(model_dir) in printed_before, result.stderr
