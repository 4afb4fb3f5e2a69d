import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import orarl
from orarl.errors import InputError
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from orarl.types import Record
from orarl.workers.rewards.functions import Response
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rewards.settings import RewardConfig
from tests.helpers import tiny
from tests.helpers.runs import ROOT, groups


def test_each_source_has_its_own_weight_task_reward_prompt_and_limit(model_dir, tmp_path):
    quiz = tiny.write_jsonl(
        tmp_path / "quiz.jsonl", [{"prompt": row["prompt"], "answer": row["answer"]} for row in tiny.rows()]
    )
    chat = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows(7)])
    (template := tmp_path / "chat.jinja").write_text("say say say {{ content }}")
    own = {"reward": f"{ROOT}/tests/user_rewards.py:cats", "format_prompt": template, "max_new_tokens": 2}
    sources = [{"path": quiz, "task": "extractive_qa"}, {"path": chat, **own}]
    settings = {
        "data.train_files": [source | {"weight": weight} for source, weight in zip(sources, (3, 1), strict=True)],
        "data.val_files": sources,
        "validation.allow_overlap": True,
        "algorithm": "orarl",
    }
    settings |= {"trainer.steps": 2, "rollout.max_new_tokens": 6, "reward.processes": 0, "actor.lr": 1e-2}
    run = orarl.train(model_dir, output_dir=tmp_path / "run", settings=settings)
    drawn = groups(RunFolder(run.path))
    of_chat = [row for group in drawn if "chat" in group["row"] for row in group["rows"]]
    assert len(of_chat) == 16
    assert max(len(row["response"].split()) for row in of_chat) == 2
    assert [row["reward"] for row in of_chat] == pytest.approx([row["response"].count("cat") / 6 for row in of_chat])
    last = run.metrics[-1]
    assert last["reward/mean"] == pytest.approx(0.75 * last["reward/mean/QUIZ"] + 0.25 * last["reward/mean/CHAT"])

    template.unlink()  # the export knows each source by its name
    result = orarl.score(run.model, [quiz, chat], output_dir=tmp_path / "scored", settings={"reward.processes": 0})
    assert [part["score"] for part in result["files"].values()] == [last["val/score/QUIZ"], last["val/score/CHAT"]]
    scored = [json.loads(line)["response"] for line in (tmp_path / "scored/predictions.jsonl").open()]
    assert scored == [row["response"] for row in RunFolder(run.path).answers(2)]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("{path:a.jsonl,wieght:2}", "Did you mean weight?"),
        ("{path:a.jsonl,weight:0}", "Use a number above 0"),
        ("{path:a.jsonl,weight:2},b.jsonl", "only some sources have a weight"),
        ("{task:math}", "names no file"),
        ("{path:a.jsonl,task:maths2}", "is not one of"),
    ],
)
def test_a_wrong_entry_is_named(entries, message):
    with pytest.raises(InputError, match=message):
        load_config([f"data.train_files=[{entries}]"])


@pytest.mark.parametrize(("labels", "suffix"), [(["score"], ""), (["bad", "good"], "#good")])
def test_a_classifier_scores_as_it_does_by_itself(model_dir, tmp_path, labels, suffix):
    model = AutoModelForSequenceClassification.from_pretrained(
        model_dir, id2label=dict(enumerate(labels)), pad_token_id=3
    )
    (tokenizer := tiny.make_tokenizer()).pad_token = "<unk>"
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    replies, record, expected = ["cat", "one two three dog"], Record("a line 1", "say the word", None, "custom"), []
    for reply in replies:
        turns = [{"role": "user", "content": record.text}, {"role": "assistant", "content": reply}]
        logits = model(torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])).logits[0]
        expected.append((logits.softmax(0)[1] if suffix else logits[0]).item())
    rewards = Rewards(RewardConfig(function=[f"model:{tmp_path}{suffix}"], processes=0))
    scores = rewards.score([Response(reply, [], record) for reply in replies])
    assert [score["overall"] for score in scores] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="Name the one to reward"):
        Rewards(RewardConfig(function=[f"model:{tmp_path}#nice"]))
    with pytest.raises(InputError, match="Name a model for sequence classification"):
        Rewards(RewardConfig(function=[f"model:{model_dir}"]))
