"""Run folders that a release wrote. Never regenerate one: a new format version adds a folder of its own."""

import json
import shutil

import pytest

from orarl.config.loading import load_config
from orarl.reporting.page import render
from orarl.reporting.runs import find_runs
from orarl.trainer import jobs
from tests.conftest import ROOT, responses, series

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("format_*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_run_folder_resumes_evaluates_and_reports(fixture, tmp_path, monkeypatch):
    """`expected.json` holds the settings, and what the release that wrote step 2 made of steps 3 and 4."""
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    expected = json.loads((fixture / "expected.json").read_text())
    evaluation = ["model.path=run/model", "data.val_files=rows.jsonl", "trainer.output_dir=evaluation"]
    assert jobs.evaluate(load_config(evaluation, train=False))["score"] == pytest.approx(expected["val/score"])
    assert "val/score" in render(find_runs([tmp_path / "copy" / "run"]), 2, 2)
    run = jobs.train(load_config([*expected["settings"], "trainer.steps=4"]))
    assert [rows for _, rows in responses(run)] == expected["responses"]
    for key, values in expected["metrics"].items():
        assert series(run, key) == pytest.approx(values, rel=1e-3, abs=1e-6)
