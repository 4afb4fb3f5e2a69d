"""The manual's commands and code, run in order on tiny models; and its links and keys."""

import re
import runpy
import shlex
import shutil
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl import algorithm
from orarl.config.schema import KEYS
from orarl.slurm import on_ray
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import ROOT
from tests.tasks.test_release import write_release

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A checkout with the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for folder in ("clips", "benchmarks", "Charades_v1"):
        (tmp_path / folder).mkdir()
    own_row, *_, video_row = blocks("json")
    (tmp_path / "train.jsonl").write_text(own_row)
    (tmp_path / "val.jsonl").write_text(own_row)
    (tmp_path / "clips.jsonl").write_text(video_row)
    (tmp_path / "quiz.csv").write_text("Frage;Antwort\nWo?;Paris\n")
    (tmp_path / "my.py").write_text("def score(response, answer):\n    return response == answer\n")
    pq.write_table(pa.Table.from_pylist(tiny.rows(4)), "train.parquet")
    tiny_vision.write_clip(tmp_path / "clips" / "17.mp4", np.arange(8))
    (manifest,) = (block for block in blocks("yaml") if "mix.yaml" in block)
    (tmp_path / "mix.yaml").write_text(re.sub(r"\b(512|5000)\b", "1", manifest))
    (tmp_path / "charades_sta_train.txt").write_text("A 1.0 2.5##a door opens\nB 0.0 3.0##a man sits\n")
    for name in "AB":
        shutil.copy("clips/17.mp4", f"Charades_v1/{name}.mp4")
    (tmp_path / "benchmarks" / "test.jsonl").write_text(video_row)
    write_release(tmp_path / "OraRL")
    (tmp_path / "annotations.jsonl").write_text(video_row)
    return tiny_agent.save_model(tmp_path / "text"), tiny_vision.save_model(tmp_path / "vision", "smolvlm")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_every_command_and_the_serving_code(workplace, monkeypatch):
    ran = set()
    for line in "".join(blocks("bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[0] in ("source", "scripts/test.sh"):  # this is running inside both
            continue
        if words[:2] == ["pip", "install"]:
            for extra in words[2].strip(".[]").split(","):
                assert f'"{extra}": [' in (ROOT / "setup.py").read_text()
            continue
        if words[0] == "sbatch":  # tests/cluster submits these files; here their arguments are checked
            script = next(word for word in words if word.endswith(".sbatch"))
            assert (ROOT / script).is_file()
            words = ["python", "-m", "orarl.main", *on_ray(words[words.index(script) + 1 :]), "data.task=extractive_qa"]
        module, *arguments = ["orarl.main", *words[1:]] if words[0] == "scripts/quickstart.sh" else words[2:]
        if module in ("orarl.main", "orarl.fetch", "orarl.compare"):
            length = ["trainer.sft_steps=1", "trainer.steps=2"] if "sft_steps" in line else ["trainer.steps=1"]
            length = ["trainer.steps=2"] if "start_from" in line else length
            arguments += [f"model.path={workplace['video' in line]}", *length, "reward.processes=0"]
            arguments += ["sampler.end=13", "data.prompts_per_step=8" if "workers=ray" in words else "rollout.n=4"]
            arguments += ["rollout.max_new_tokens=null", "tools.max_turn_tokens=null"]
            arguments += ["validation.max_new_tokens=4"] * ("maze" not in words)  # its first room takes more
            arguments += ["rollout=transformers"] * ("model.lora_rank=16" in words)  # tests/cluster runs vLLM
            arguments += ["trainer.dry_run=true"] * ("workers=ray" in words)  # too many ranks for a test
        if "data.release" in line:
            arguments += [f"model.path={workplace[1]}", "rollout=transformers", "data.media_root=."]
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        print(line)
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        ran.add(module)
    assert ran == {
        f"orarl.{name}" for name in ("main", "compare", "evaluate", "prepare", "report", "fetch", "export", "predict")
    }
    (serving,) = (block for block in blocks("python") if "model_inputs" in block)
    exec(serving, names := {})
    assert names["output"].shape[1] > names["inputs"]["input_ids"].shape[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_keys_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    ours = re.sub(r"^(\|[^|]*\|).*", r"\1", text, flags=re.M) if page.name == "migrating.md" else text
    sections = "|".join({key.partition(".")[0] for key in KEYS})
    for key in re.findall(rf"`((?:{sections})\.[a-z_0-9]+)[`=]", ours):
        assert any(f"{known}.".startswith(f"{key}.") for known in KEYS), key


def test_the_worked_group_has_the_methods_numbers():
    data, rows = tiny.reward_batch([0] * 6 + [0.2, 0.6], oracle=1.0), []
    select = partial(
        algorithm.select_orarl_rollouts, n_rollouts=8, prune_ratio=0.5, world_size=1, positive_quota=1, negative_quota=2
    )
    for stage in (
        algorithm.compute_orarl_advantages,
        select,
        algorithm.correct_orarl_advantages,
        algorithm.apply_maxent_weights,
    ):
        data, _ = stage(data)
        found = dict(zip(data.non_tensor_batch["row"], data.batch["advantages"][:, 0].tolist(), strict=True))
        rows.append(" | ".join(f"{found[row]:.2f}" if row in found else "dropped" for row in (0, 6, 7, 8)))
    assert all(f"| {row} |" in (ROOT / "docs/concepts.md").read_text() for row in rows), rows
