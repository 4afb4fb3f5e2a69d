"""Three steps of each method and feature, against a record of them. A change that is meant to alter nothing must pass.

After a change that is meant to, write the record again: ORARL_REPIN=1 pytest tests/trainer/test_pinned.py
"""

import hashlib
import json
import os

import pytest

from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.methods import METHODS
from tests.helpers.runs import ROOT, responses, series, weights

RECORD = ROOT / "tests" / "fixtures" / "pinned.json"
METRICS = "actor/loss", "actor/grad_norm", "actor/entropy", "actor/kl", "actor/rows", "reward/mean", "val/score"


def video(folder):
    model, records = tiny_vision.save_model(folder / "model", "qwen3_5"), tiny_vision.write_rows(folder)
    return f"model.path={model}", f"data.train_files={records}", f"data.val_files={records}", "actor.lr=1e-3"


def tools(folder):
    return *tiny_agent.settings(folder, tiny_agent.save_model(folder / "model")), "trainer.steps=3"


def curriculum(folder):
    records = [record | {"level": number % 3 + 1} for number, record in enumerate(tiny.rows())]
    return f"data.train_files={tiny.write_jsonl(folder / 'levels.jsonl', records)}", "sampler=mixture"


def lora(_):
    return "model.lora_rank=2", "reference.kl_loss_coef=0.1"


FEATURES = {feature.__name__: feature for feature in (lora, video, tools, curriculum)}


@pytest.mark.parametrize("name", [*METHODS, *FEATURES])
def test_three_steps_are_as_recorded(train, tmp_path, name):
    run = train(*METHODS.get(name) or FEATURES[name](tmp_path))
    found = {key: series(run, key) for key in METRICS}
    found["weights"] = [sum(tensor.double().square().sum().item() for tensor in weights(run).values())]
    found["samples"] = hashlib.sha256(json.dumps([texts for _, texts in responses(run)]).encode()).hexdigest()[:16]
    record = json.loads(RECORD.read_text())
    if os.environ.get("ORARL_REPIN"):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (record | {name: found}).items())
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return
    assert found["samples"] == record[name]["samples"]
    assert found["weights"] == pytest.approx(record[name]["weights"], rel=1e-5)
    for key in METRICS:
        assert found[key] == pytest.approx(record[name][key], rel=1e-3, abs=1e-5), key
