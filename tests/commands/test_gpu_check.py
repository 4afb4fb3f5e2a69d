"""Run the GPU check at its tiny size: on a GPU where there is one, and else on the CPU."""

import subprocess
import sys

import pytest

from orarl.workers.model.policy import SharedPrefixPolicy
from tests.helpers.runs import ROOT

BREAKING_CHECK = """
import os, time
def rows(name, tiny, folder):
    yield [name, "ok"]
    {"dies": lambda: os._exit(9), "hangs": lambda: time.sleep(600), "raises": lambda: 1 / 0}[name]()
"""


@pytest.fixture(autouse=True)
def _scripts_on_the_path(monkeypatch, tmp_path):
    (tmp_path / "breaking.py").write_text(BREAKING_CHECK)
    monkeypatch.syspath_prepend(ROOT / "scripts" / "gpu_check")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
def test_every_row_passes_without_the_packages_that_a_bare_machine_lacks(monkeypatch, tmp_path):
    absent = ["vllm", "av", "plotly", "loky", "diskcache", "tenacity"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, ROOT / "scripts" / "gpu_check", "--tiny", "--seconds=850"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stdout

    lines = [line for line in result.stdout.splitlines() if line.startswith("| ") and not line.endswith("Result |")]
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert [row[0] for row in rows if row[-1].startswith("skipped")] == ["graphs", "vllm", "cards"]
    assert [row[-1] for row in rows].count("ok") == 33
    timing_rows = [row for row in rows if any(cell.endswith("%") for cell in row)]
    assert len(timing_rows) == 3
    assert min(float(row[3]) for row in timing_rows) > 0


def test_a_small_tensor_whose_gradient_is_one_percent_off_is_named(monkeypatch, tmp_path):
    import agreement

    score = SharedPrefixPolicy._score

    def score_with_a_wrong_gradient(self, *arguments):
        weight = self.model.get_decoder().norm.weight
        if not weight._backward_hooks:
            weight.register_hook(lambda gradient: 1.01 * gradient)
        return score(self, *arguments)

    monkeypatch.setattr(SharedPrefixPolicy, "_score", score_with_a_wrong_gradient)
    *_, error, worst_tensor, verdict = next(agreement.rows("qwen3", True, tmp_path))
    assert error == "1.0e-02"
    assert worst_tensor == "norm.weight"
    assert verdict.startswith("FAILED: 1 ")
    assert "model.norm.weight" in verdict


@pytest.mark.parametrize(
    ("name", "seconds", "why"), [("dies", 60, "code 9"), ("hangs", 4, "not done"), ("raises", 60, "ZeroDivisionError")]
)
def test_a_check_that_breaks_keeps_its_earlier_rows_and_becomes_a_row(name, seconds, why):
    from isolation import isolated

    first, second = isolated("breaking", name, True, seconds)
    assert first == [name, "ok"]
    assert why in second[-1]
