"""Every name, key and command that a release's manual showed, and the names that today's shows."""

import importlib.util
import inspect
import pkgutil
import re

from omegaconf import OmegaConf

from orarl import algorithm
from orarl.batch import COLUMNS
from orarl.config.schema import KEYS
from orarl.trainer.run.settings import config_from
from tests.helpers import tiny
from tests.helpers.manual import PAGES, blocks
from tests.helpers.runs import ROOT, groups

API = (ROOT / "docs" / "api.md").read_text()
RELEASED = ROOT / "tests" / "fixtures" / "format_1" / "run" / "config.yaml"


def test_each_dotted_name_and_command_in_the_manual_exists():
    text = "".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"`(orarl(?:\.\w+)+)[`(]", text)) - {"orarl.json"}
    assert {"orarl.train", "orarl.trainer.Stage", "orarl.tools.Turn", "orarl.serving.model_inputs"} <= names
    assert all(pkgutil.resolve_name(name) for name in names)
    commands = set(re.findall(r"python -m (orarl\.\w+)", API))
    assert len(commands) == 9
    assert all(importlib.util.find_spec(command) for command in commands)


def test_the_algorithms_functions_take_the_keywords_that_the_manual_shows():
    shown = dict(re.findall(r"`(\w+)\(data, ([^)]*)\)`", API.partition("## `orarl.trainer")[0]))
    assert shown.keys() == set(algorithm.__all__) - {"LossInputs", "term"}
    for name, keywords in shown.items():
        assert set(re.findall(r"\w+", keywords)) <= inspect.signature(getattr(algorithm, name)).parameters.keys()


def test_each_released_key_can_be_set_and_keeps_its_value():
    saved = OmegaConf.load(RELEASED)
    keys = [f"{section}.{name}" for section in saved for name in saved[section]]
    assert len(keys) > 150
    assert all(any(f"{known}.".startswith(f"{key}.") for known in KEYS) for key in keys)
    values = OmegaConf.to_container(saved)
    settings = {f"{section}.{name}": value for section in values for name, value in values[section].items()}
    plain = {key: value for key, value in settings.items() if isinstance(value, int | float)}
    assert config_from(plain).settings().items() >= plain.items()


def test_the_released_columns_are_declared():
    released = """uid example prompt ground_truth draw rank sample is_oracle_row truncated response_text episode
    responses attention_mask response_mask rollout_log_probs token_level_scores token_level_rewards old_log_probs
    old_top_p_log_probs entropy ref_log_probs advantages returns orarl_policy_std orarl_policy_rms maxent_q
    maxent_weight maxent_factor run_id turn"""
    assert set(released.split()) <= COLUMNS.keys()


def test_the_manuals_task_and_family_train(train, tmp_path):
    (tmp_path / "my.py").write_text("".join(code for code in blocks("python") if re.search("^class ", code, re.M)))
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "one two cat", "answer": "cat two one"}] * 4)
    parts = f"data.task={tmp_path}/my.py:Backwards", f"model.family={tmp_path}/my.py:Olmo"
    model = f"model.path={tiny.save_model(tmp_path / 'olmo', 'olmo')}"
    run = train(model, *parts, f"data.train_files={path}", f"data.val_files={path}", "trainer.steps=1")
    oracle = groups(run)[0]["rows"][-1]
    assert (oracle["response"], oracle["reward"]) == ("cat two one", 1)
