"""The GPU check at its tiny size: on a GPU where there is one, else on the CPU."""

import subprocess
import sys

import pytest

from orarl.workers.model.policy import SharedPrefixPolicy
from tests.helpers.runs import ROOT

BREAKING = """
import os, time
def rows(name, tiny, folder):
    yield [name, "ok"]
    {"dies": lambda: os._exit(9), "hangs": lambda: time.sleep(600), "raises": lambda: 1 / 0}[name]()
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch, tmp_path):
    (tmp_path / "breaking.py").write_text(BREAKING)
    monkeypatch.syspath_prepend(ROOT / "scripts" / "gpu_check")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
def test_every_row_passes_without_the_packages_that_a_bare_machine_lacks(monkeypatch, tmp_path):
    absent = ["vllm", "av", "plotly", "loky", "diskcache", "tenacity"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, ROOT / "scripts" / "gpu_check", "--tiny", "--seconds=850"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    rows = [
        line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith(("| q", "| g", "| l"))
    ]
    assert [row[-1] for row in rows] == ["ok"] * 32 and result.returncode == 0, result.stdout
    assert all(float(row[3]) > 0 and (row[1] == "TRL" or row[7].endswith("%")) for row in rows[28:])


def test_a_small_tensor_whose_gradient_is_one_percent_off_is_named(monkeypatch, tmp_path):
    import agreement

    def score(self, *arguments, right=SharedPrefixPolicy._score):
        if not (weight := self.model.get_decoder().norm.weight)._backward_hooks:
            weight.register_hook(lambda gradient: 1.01 * gradient)
        return right(self, *arguments)

    monkeypatch.setattr(SharedPrefixPolicy, "_score", score)
    row = next(agreement.rows("qwen3", True, tmp_path))
    assert row[-3:] == ["1.0e-02", "norm.weight", "FAILED: 1 over their limits, such as model.norm.weight"]


@pytest.mark.parametrize(
    ("name", "seconds", "why"), [("dies", 60, "code 9"), ("hangs", 4, "not done"), ("raises", 60, "ZeroDivisionError")]
)
def test_a_check_that_breaks_keeps_its_earlier_rows_and_becomes_a_row(name, seconds, why):
    from isolation import isolated

    first, second = isolated("breaking", name, True, seconds)
    assert first == [name, "ok"] and why in second[-1]
