"""When in doubt, two runs differ; and what a start chose is read back."""

import json
import math
import os
import random
import re

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from orarl import plugins
from orarl.errors import InputError
from orarl.plugins import Inline
from orarl.trainer import trainer
from orarl.trainer.run.changes import PART_WORDING, ChangeKind, Part
from orarl.trainer.run.fingerprint import weights_fingerprint
from orarl.trainer.run.settings import config_from
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import series
from tests.helpers.stored_runs import folder_contents, recorded

REWARD = """import parts
def score(response, answer, bonus, judge):
    return float(response == answer) * parts.FACTOR + bonus * len(judge) / 100
"""
FLAKY_REWARD = """import os
def score(response, answer, number):
    return float(response == answer and number >= int(os.environ["FIRST_GOOD"]))
"""


def edit_one_weight(path, generator):
    tensors = load_file(path)
    values = tensors[generator.choice(sorted(tensors))].view(-1)
    values[generator.randrange(len(values))] += 1
    save_file(tensors, path, metadata={"format": "pt"})


def edit_one_cell(path, column, generator):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    row = generator.choice(rows)
    row[column] += 1 if column == "bonus" else " cat"
    tiny.write_jsonl(path, rows)


def swap_two_rows(path, generator):
    lines = path.read_text().splitlines(keepends=True)
    first, second = generator.sample(range(len(lines)), 2)
    lines[first], lines[second] = lines[second], lines[first]
    path.write_text("".join(lines))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_no_single_change_returns_the_finished_run(train, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    model = tiny.save_model(project / "model")
    rows = tiny.write_jsonl(project / "train.jsonl", [row | {"bonus": 0} for row in tiny.rows()])
    val_rows = tiny.write_jsonl(project / "val.jsonl", [row | {"bonus": 0} for row in tiny.rows(3)])
    (project / "reward.py").write_text(REWARD)
    (project / "parts.py").write_text("FACTOR = 1\n")
    (project / "prompt.jinja").write_text("say {{ content }}")
    settings = [
        f"model.path={model}",
        f"data.train_files={rows}",
        f"data.val_files={val_rows}",
        f"data.format_prompt={project}/prompt.jinja",
        f"reward.function={project}/reward.py:score",
        "++reward.kwargs.judge=${oc.env:JUDGE}",
        "trainer.steps=1",
    ]
    generator = random.Random(0)
    chat_template = model / "chat_template.jinja"
    edits = {
        "a weight": lambda: edit_one_weight(model / "model.safetensors", generator),
        "a prompt": lambda: edit_one_cell(rows, "prompt", generator),
        "a label": lambda: edit_one_cell(rows, "answer", generator),
        "a column that only the reward reads": lambda: edit_one_cell(rows, "bonus", generator),
        "that column in validation": lambda: edit_one_cell(val_rows, "bonus", generator),
        "a validation label": lambda: edit_one_cell(val_rows, "answer", generator),
        "the order": lambda: swap_two_rows(rows, generator),
        "the prompt template": lambda: replace_text(project / "prompt.jinja", "say", "the"),
        "the chat template": lambda: replace_text(chat_template, "{% endfor %}", "{% endfor %}{{ '' }}"),
        "the reward": lambda: replace_text(project / "reward.py", "100", "101"),
        "a module that it imports": lambda: replace_text(project / "parts.py", "1", "2"),
        "its judge": lambda: monkeypatch.setenv("JUDGE", "judge-model-70b"),
    }
    monkeypatch.setenv("JUDGE", "judge-model-8b")
    run = train(*settings, folder="run")
    history = run.history()
    originals = {path: content for path, content in folder_contents(project).items() if path.suffix != ".pyc"}

    unnoticed = []
    for name, edit in edits.items():
        edit()
        try:
            train(*settings, folder="run")
            unnoticed.append(name)
        except InputError as error:
            assert str(error).startswith(str(run.path)), name
        monkeypatch.setenv("JUDGE", "judge-model-8b")
        for path, content in originals.items():
            path.write_bytes(content)
    assert unnoticed == []
    assert train(*settings, folder="run").history() == history


def test_an_image_of_the_same_size_and_time_does_not_return_the_finished_run(train, tmp_path):
    model = tiny_vision.save_model(tmp_path / "model", "qwen3_vl")
    image = tmp_path / "a.bmp"
    rows = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.rows(1)[0] | {"answer": "red", "image": image.name}])
    settings = [f"model.path={model}", f"data.train_files={rows}", "data.val_files=null", "algorithm=sft"]

    def train_on(colour):
        Image.new("RGB", (64, 64), colour).save(image)
        os.utime(image, (0, 0))
        return train(*settings, "data.prompts_per_step=1", "trainer.steps=1", folder="run")

    train_on("red")
    with pytest.raises(InputError, match=re.escape(PART_WORDING[Part.TRAINING_TEXT])):
        train_on("blue")
    assert train_on("red").changes() == []


def test_every_byte_of_the_weights_counts(tmp_path):
    path = tmp_path / "model.safetensors"
    content = bytearray(2**23)
    path.write_bytes(content)
    digests = {weights_fingerprint(tmp_path)}
    for index in random.Random(0).sample(range(len(content)), 5):
        content[index] = 1
        path.write_bytes(content)
        digests.add(weights_fingerprint(tmp_path))
    assert len(digests) == 6


def test_a_changed_object_starts_a_new_run_or_is_refused_unless_the_user_says_resume(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = dict(override.split("=", 1) for override in base) | {"algorithm": "grpo", "trainer.steps": 1}

    def config(words, **more):
        return config_from(settings | {"reward.function": lambda response: response in words} | more)

    run = trainer.train(config(["cat"]))
    assert config(["cat"]).trainer.output_dir == str(run.path)
    assert config(["dog"]).trainer.output_dir != str(run.path)

    longer = {"trainer.output_dir": run.path, "trainer.steps": 2}
    with pytest.raises(InputError, match="resume=True"):
        trainer.train(config(["dog"], **longer))
    trainer.train(config(["dog"], **longer), resume=True)
    assert series(run, "step") == [0, 1, 2]
    assert recorded(run) == [(1, ChangeKind.OBJECT_UNVERIFIED, Part.REWARD_OBJECT)]


@pytest.mark.parametrize("import_path", ["{folder}/edited_reward.py:score", "edited_reward:score"])
def test_an_edited_module_is_imported_anew_by_the_next_job(import_path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_reward.py").write_text("from edited_part import FACTOR\ndef score():\n    return FACTOR\n")
    scores = []
    for factor in (1, 2):
        (tmp_path / "edited_part.py").write_text(f"FACTOR = {factor}\n")
        plugins.forget_user_code()
        score = plugins.load(import_path.format(folder=tmp_path), "reward.function")
        scores.append(score())
    assert scores == [1, 2]


def test_two_objects_of_one_name_are_unequal():
    first = Inline(lambda: 1)
    second = Inline(lambda: 2)
    assert (first == second) is False
    assert (first != second) is True
    assert (first == first) is True
    assert (first != first) is False


def test_other_tokens_from_the_same_files_do_not_stop_a_run(train, monkeypatch):
    """This is what another release of transformers or of orarl may bring."""
    train("trainer.steps=1", folder="run")
    monkeypatch.setattr("orarl.trainer.run.fingerprint.tokens_fingerprint", lambda examples: "other")
    run = train("trainer.steps=2", folder="run")
    assert series(run, "step") == [0, 1, 2]
    assert recorded(run) == [(1, ChangeKind.RETOKENIZED, None), (1, ChangeKind.DRAWS_RESTARTED, None)]


@pytest.mark.parametrize(("failing_at_start", "failing_later"), [(5, 0), (0, 5)])
def test_the_supervised_steps_stay_when_other_records_get_an_oracle(
    failing_at_start, failing_later, train, tmp_path, monkeypatch
):
    monkeypatch.setattr("orarl.trainer.schedule.AUTOMATIC_STEPS", 0)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"number": n} for n, row in enumerate(tiny.rows())])
    (tmp_path / "flaky.py").write_text(FLAKY_REWARD)
    settings = [f"data.train_files={rows}", "data.val_files=null", f"reward.function={tmp_path}/flaky.py:score"]
    for first_good, steps in ((failing_at_start, 1), (failing_later, 4)):
        monkeypatch.setenv("FIRST_GOOD", str(first_good))
        run = train(*settings, "trainer.sft_steps=auto", f"trainer.steps={steps}", folder="run")
    supervised_steps = math.ceil((12 - failing_at_start) / 4)
    assert len(series(run, "reward/mean")) == 4 - supervised_steps
