"""Run the manual's commands and code in order on tiny models, and check its links, keys and numbers."""

import inspect
import re
import shlex
import shutil
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl import algorithm
from orarl.__main__ import main
from orarl.config.schema import KEYS
from orarl.slurm import on_ray
from orarl.trainer.trainer import Trainer
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.manual import PAGES, blocks
from tests.helpers.release import write_release
from tests.helpers.runs import ROOT

COMMANDS = ("train", "keys", "compare", "evaluate", "prepare", "report", "fetch", "export", "predict")
COMMANDS_WITH_TRAINING_SETTINGS = ("train", "fetch", "compare")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def block_with(language, text):
    (block,) = [block for block in blocks(language) if text in block]
    return block


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Work in a folder with the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")

    text_record = blocks("json")[0]
    (tmp_path / "train.jsonl").write_text(text_record)
    (tmp_path / "val.jsonl").write_text(text_record)
    (tmp_path / "quiz.csv").write_text("Frage;Antwort\nWo?;Paris\n")
    (tmp_path / "my.py").write_text("def score(response, answer):\n    return response == answer\n")
    pq.write_table(pa.Table.from_pylist(tiny.rows(4)), "train.parquet")

    video_record = blocks("json")[-1]
    for folder in ("clips", "benchmarks", "Charades_v1"):
        (tmp_path / folder).mkdir()
    for name in ("clips.jsonl", "benchmarks/test.jsonl", "annotations.jsonl"):
        (tmp_path / name).write_text(video_record)
    tiny_vision.write_clip(tmp_path / "clips" / "17.mp4", np.arange(8))
    write_release(tmp_path / "OraRL")

    manifest = block_with("yaml", "mix.yaml")
    (tmp_path / "mix.yaml").write_text(re.sub(r"\b(512|5000)\b", "1", manifest))
    (tmp_path / "charades_sta_train.txt").write_text("A 1.0 2.5##a door opens\nB 0.0 3.0##a man sits\n")
    for name in ("A", "B"):
        shutil.copy("clips/17.mp4", f"Charades_v1/{name}.mp4")
    return tmp_path


def check_extras_exist(requirement):
    if requirement == "openai":  # The extra `test` has it.
        return
    for extra in requirement.strip(".[]").split(","):
        assert f'"{extra}": [' in (ROOT / "setup.py").read_text()


def as_subcommand(words):
    """Return the subcommand that a line of the manual runs, and its arguments."""
    if words[0] == "scripts/quickstart.sh":
        return "train", words[1:]
    if words[0] == "sbatch":  # tests/cluster submits these files. Here their arguments are checked.
        script = next(word for word in words if word.endswith(".sbatch"))
        assert (ROOT / script).is_file()
        arguments = words[words.index(script) + 1 :]
        return "train", [*on_ray(arguments), "data.task=extractive_qa"]
    assert words[0] == "orarl"
    return words[1], words[2:]


def tiny_overrides(line, arguments, model):
    """Return the overrides that make a training command fit a test."""
    overrides = [
        f"model.path={model}",
        "reward.processes=0",
        "trainer.minutes=null",
        "sampler.end=13",
        "rollout.max_new_tokens=null",
        "tools.max_turn_tokens=null",
    ]
    if "start_from" in line:
        overrides += ["trainer.steps=2"]
    elif "sft_steps" in line:
        overrides += ["trainer.sft_steps=1", "trainer.steps=2"]
    else:
        overrides += ["trainer.steps=1"]
    if "workers=ray" in arguments:
        overrides += ["data.prompts_per_step=8", "trainer.dry_run=true"]  # It has too many ranks for a test.
    else:
        overrides += ["rollout.n=4"]
    if "maze" not in line and "directory" not in line:  # Their first prompts take more tokens.
        overrides += ["validation.max_new_tokens=4"]
    if "model.lora_rank=16" in arguments:
        overrides += ["rollout=transformers"]  # tests/cluster runs vLLM.
    return overrides


@pytest.mark.slow
def test_every_command_and_the_serving_code_run(checkout, monkeypatch):
    text_model = tiny_agent.save_model(checkout / "text")
    vision_model = tiny_vision.save_model(checkout / "vision", "smolvlm")
    commands_run = set()
    for line in "".join(blocks("bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[0] in ("source", "scripts/test.sh"):  # This test is running inside both.
            continue
        if words[:2] == ["pip", "install"]:
            check_extras_exist(words[2])
            continue
        name, arguments = as_subcommand(words)
        if name in COMMANDS_WITH_TRAINING_SETTINGS:
            arguments += tiny_overrides(line, arguments, vision_model if "video" in line else text_model)
        if "data.release" in line:
            arguments[0] = str(vision_model)
            arguments += ["rollout=transformers", "data.media_root=."]
        print(line)  # A failure then shows which line it was.
        monkeypatch.setattr(sys, "argv", ["orarl", name, *arguments])
        main()
        commands_run.add(name)
    assert commands_run == set(COMMANDS)

    variables = {}
    exec(block_with("python", "model_inputs"), variables)
    assert variables["output"].shape[1] > variables["inputs"]["input_ids"].shape[1]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@every_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target)


def is_attribute_of_trainer(name):
    """Tell whether a name such as `trainer.global_step` is that of a `Trainer`'s attribute."""
    owner, _, attribute = name.partition(".")
    is_assigned = re.search(rf"self\.{attribute}\b", inspect.getsource(Trainer))
    return owner == "trainer" and (hasattr(Trainer, attribute) or is_assigned)


@every_page
def test_every_key_that_a_page_names_exists(page):
    text = page.read_text()
    if page.name == "migrating.md":  # Only the first column of its tables has our keys.
        text = re.sub(r"^(\|[^|]*\|).*", r"\1", text, flags=re.M)
    sections = "|".join({key.partition(".")[0] for key in KEYS})
    for key in re.findall(rf"`((?:{sections})\.[a-z_0-9]+)[`=]", text):
        is_setting = any(known == key or known.startswith(f"{key}.") for known in KEYS)
        assert is_setting or is_attribute_of_trainer(key), key


def test_the_worked_group_has_the_numbers_that_the_method_gives():
    select = partial(
        algorithm.select_orarl_rollouts, n_rollouts=8, prune_ratio=0.5, world_size=1, positive_quota=1, negative_quota=2
    )
    stages = [
        algorithm.compute_orarl_advantages,
        select,
        algorithm.correct_orarl_advantages,
        algorithm.apply_maxent_weights,
    ]
    page = (ROOT / "docs/concepts.md").read_text()
    data = tiny.reward_batch([0] * 6 + [0.2, 0.6], oracle=1.0)
    for stage in stages:
        data, _ = stage(data)
        advantages = dict(zip(data.non_tensor_batch["row"], data.batch["advantages"][:, 0].tolist(), strict=True))
        cells = [f"{advantages[row]:.2f}" if row in advantages else "dropped" for row in (0, 6, 7, 8)]
        assert f"| {' | '.join(cells)} |" in page
