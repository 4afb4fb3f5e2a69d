"""When in doubt, two runs differ; and what a start chose is read back."""

import functools
import json
import math
import os
import random
import re
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from orarl import plugins
from orarl.config.loading import config_from, load_config
from orarl.errors import InputError
from orarl.plugins import Inline
from orarl.trainer import build, state
from orarl.trainer.run.fingerprint import weights_fingerprint
from orarl.trainer.run.pickles import pickle_digest
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import series

REWARD = """import parts
def score(response, answer, bonus, judge):
    return float(response == answer) * parts.FACTOR + bonus * len(judge) / 100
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
    (project := tmp_path / "project").mkdir()
    model, generator = tiny.save_model(project / "model"), random.Random(0)
    rows = tiny.write_jsonl(project / "train.jsonl", [row | {"bonus": 0} for row in tiny.rows()])
    val = tiny.write_jsonl(project / "val.jsonl", [row | {"bonus": 0} for row in tiny.rows(3)])
    (project / "reward.py").write_text(REWARD)
    (project / "parts.py").write_text("FACTOR = 1\n")
    (project / "prompt.jinja").write_text("say {{ content }}")
    settings = [
        *(f"model.path={model}", f"data.train_files={rows}", f"data.val_files={val}", "trainer.steps=1"),
        *(f"reward.function={project}/reward.py:score", "++reward.kwargs.judge=${oc.env:JUDGE}"),
        f"data.format_prompt={project}/prompt.jinja",
    ]
    changes = {
        "a weight": lambda: edit_one_weight(model / "model.safetensors", generator),
        "a prompt": lambda: edit_one_cell(rows, "prompt", generator),
        "a label": lambda: edit_one_cell(rows, "answer", generator),
        "a column that only the reward reads": lambda: edit_one_cell(rows, "bonus", generator),
        "that column in validation": lambda: edit_one_cell(val, "bonus", generator),
        "a validation label": lambda: edit_one_cell(val, "answer", generator),
        "the order": lambda: swap_two_rows(rows, generator),
        "the prompt template": lambda: replace_text(project / "prompt.jinja", "say", "the"),
        "the chat template": lambda: replace_text(
            model / "chat_template.jinja", "{% endfor %}", "{% endfor %}{{ '' }}"
        ),
        "the reward": lambda: replace_text(project / "reward.py", "100", "101"),
        "a module that it imports": lambda: replace_text(project / "parts.py", "1", "2"),
        "its judge": lambda: monkeypatch.setenv("JUDGE", "judge-model-70b"),
    }
    monkeypatch.setenv("JUDGE", "judge-model-8b")
    history = train(*settings, folder="run").history()
    original = {path: path.read_bytes() for path in project.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    returned = []
    for name, change in changes.items():
        change()
        try:
            train(*settings, folder="run")
            returned.append(name)
        except InputError as error:
            assert re.search("holds a (different|finished) run", str(error))
        monkeypatch.setenv("JUDGE", "judge-model-8b")
        for path, content in original.items():
            path.write_bytes(content)
    assert returned == []
    assert train(*settings, folder="run").history() == history


def test_an_image_of_the_same_size_and_time_does_not_return_the_finished_run(train, tmp_path):
    model, image = tiny_vision.save_model(tmp_path / "model", "qwen3_vl"), tmp_path / "a.bmp"
    rows = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.rows(1)[0] | {"answer": "red", "image": image.name}])
    settings = f"model.path={model}", f"data.train_files={rows}", "data.val_files=null", "algorithm=sft"

    def train_on(colour):
        Image.new("RGB", (64, 64), colour).save(image)
        os.utime(image, (0, 0))
        return train(*settings, "data.prompts_per_step=1", "trainer.steps=1", folder="run")

    train_on("red")
    with pytest.raises(InputError, match="holds a finished run"):
        train_on("blue")
    assert train_on("red").changes() == []


def test_every_byte_of_the_weights_counts(tmp_path):
    generator, content = random.Random(0), bytearray(2**23)
    (path := tmp_path / "model.safetensors").write_bytes(content)
    seen = {weights_fingerprint(tmp_path)}
    for place in generator.sample(range(len(content)), 5):
        content[place] = 1
        path.write_bytes(content)
        seen.add(weights_fingerprint(tmp_path))
    assert len(seen) == 6


def reading(value):
    return lambda response: response in value


def caching(value):
    return functools.cache(lambda response: response in value)


def as_class(value):
    return type("Reward", (), {"accepted": value})


@pytest.mark.parametrize("make", [reading, caching, as_class, lambda value: as_class(value)()])
@pytest.mark.parametrize(
    ("first", "second"),
    [(("yes", "y"), ("no", "n")), ({"a": [1]}, {"a": [2]}), (re.compile("a"), re.compile("b")), ({"a"}, {"b"})],
)
def test_an_object_counts_with_every_value_that_it_reads(make, first, second):
    assert pickle_digest(make(first)) == pickle_digest(make(first))
    assert pickle_digest(make(first)) != pickle_digest(make(second))


def test_an_object_that_cannot_be_pickled_equals_no_other():
    reward = reading([threading.Lock()])
    assert pickle_digest(reward) != pickle_digest(reward)


@pytest.mark.parametrize("client", ["None", "threading.Lock()"])
def test_an_imported_function_counts_with_its_code(client, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for factor in (1, 1, 20):
        source = f"import threading\nCLIENT = {client}\ndef score(response):\n    return CLIENT or {factor}\n"
        (tmp_path / "imported_reward.py").write_text(source)
        digests.append(pickle_digest(__import__("imported_reward").score))
        del sys.modules["imported_reward"]
    assert digests[0] == digests[1] != digests[2]


def test_a_notebooks_cell_has_one_pickle_in_every_kernel():
    cell = "class Reward:\n    words = set(WORDS)\n    def __call__(self, text):\n        return text in self.words"
    digests, words = set(), [str(number) for number in range(50)]
    for kernel, order in enumerate((words, words[::-1])):
        exec(
            compile(cell, f"/tmp/ipykernel_{kernel}/cell.py", "exec"), names := {"__name__": "__main__", "WORDS": order}
        )
        digests.add(pickle_digest(names["Reward"]()))
    assert len(digests) == 1


def test_a_changed_object_starts_a_new_run_or_is_refused_unless_the_user_says_resume(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {key: value for key, _, value in (word.partition("=") for word in base)} | {"algorithm": "grpo"}

    def config(words, **more):
        return config_from(given | {"reward.function": reading(words), "trainer.steps": 1} | more)

    run = build.train(config(["cat"]))
    assert config(["cat"]).trainer.output_dir == str(run.path)
    assert config(["dog"]).trainer.output_dir != str(run.path)
    longer = {"trainer.output_dir": run.path, "trainer.steps": 2}
    with pytest.raises(InputError, match="resume=True"):
        build.train(config(["dog"], **longer))
    assert series(build.train(config(["dog"], **longer), resume=True), "step") == [0, 1, 2]
    assert "reward's code" in run.changes()[0]["change"]


@pytest.mark.parametrize("reference", ["{folder}/edited_reward.py:score", "edited_reward:score"])
def test_an_edited_module_is_imported_anew_by_the_next_job(reference, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_reward.py").write_text("from edited_part import FACTOR\ndef score():\n    return FACTOR\n")
    scores = []
    for factor in (1, 2):
        (tmp_path / "edited_part.py").write_text(f"FACTOR = {factor}\n")
        plugins.forget_files()
        scores.append(plugins.load(reference.format(folder=tmp_path), "reward.function")())
    assert scores == [1, 2]


def test_two_objects_of_one_name_are_unequal():
    first, second = Inline(lambda: 1), Inline(lambda: 2)
    assert (first == second, first != second) == (False, True)
    assert (first == first, first != first) == (True, False)


def test_other_tokens_from_the_same_files_do_not_stop_a_run(train, monkeypatch):
    """This is what another release of transformers or of orarl may bring."""
    train("trainer.steps=1", folder="run")
    monkeypatch.setattr("orarl.trainer.run.fingerprint.tokens_fingerprint", lambda examples: "other")
    run = train("trainer.steps=2", folder="run")
    assert series(run, "step") == [0, 1, 2]
    assert "other tokens" in run.changes()[0]["change"]


FLAKY = """import os
def score(response, answer, number):
    return float(response == answer and number >= int(os.environ["FIRST_GOOD"]))
"""


@pytest.mark.parametrize(("before", "after"), [(5, 0), (0, 5)])
def test_the_supervised_steps_stay_when_other_records_get_an_oracle(before, after, train, tmp_path, monkeypatch):
    monkeypatch.setattr("orarl.trainer.schedule.AUTOMATIC_STEPS", 0)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"number": n} for n, row in enumerate(tiny.rows())])
    (tmp_path / "flaky.py").write_text(FLAKY)
    settings = f"data.train_files={rows}", "data.val_files=null", f"reward.function={tmp_path}/flaky.py:score"
    for first_good, steps in ((before, 1), (after, 4)):
        monkeypatch.setenv("FIRST_GOOD", str(first_good))
        run = train(*settings, "trainer.sft_steps=auto", f"trainer.steps={steps}", folder="run")
    assert len(series(run, "reward/mean")) == 4 - math.ceil((12 - before) / 4)


@pytest.mark.parametrize(
    "value",
    [
        {"best": -math.inf},
        {1: "a", (2, 3): [math.inf]},
        {"seen": {1, 2}, "pair": (1, [2])},
        {state.TYPE: "float", "value": 1},
        {"sums": np.array([1, math.inf], "float32"), "counts": torch.arange(3)},
    ],
)
def test_a_stages_state_comes_back_equal(value):
    saved = json.dumps(state._encode(value, "mine"), allow_nan=False)
    assert repr(state._decode(json.loads(saved))) == repr(value)


def test_a_state_that_cannot_come_back_is_refused():
    with pytest.raises(InputError, match="stage mine"):
        state._encode({"file": object()}, "mine")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (r"data.oracle_template='<a>\n{{ answer }}'", "<a>\n{{ answer }}"),
        (r'rollout.stop=["\n","\t"]', ["\n", "\t"]),
        (r"rollout.stop=[\n]", ["\n"]),
        (
            r"data.instruction='Think.\nAnswer in \boxed{\text{x}}, x \neq 0.'",
            "Think.\nAnswer in \\boxed{\\text{x}}, x \\neq 0.",
        ),
        (r"data.instruction='Print \\n.'", r"Print \n."),
    ],
)
def test_a_typed_backslash_and_n_is_a_newline(word, expected):
    assert load_config([word]).settings()[word.partition("=")[0]] == expected
