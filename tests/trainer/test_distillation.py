"""A teacher scores the student's samples: another model, or the reference with the label in its prompt."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.errors import InputError
from orarl.trainer.stages.teacher import Teacher
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, rewards, series

HINT = "teacher.hint='now {{ label }}'"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another architecture and width, and with a head that is padded past the vocabulary."""
    settings = {"kind": "mistral", "seed": 1, "hidden_size": 48, "vocab_size": len(tiny.VOCABULARY) + 3}
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), **settings)


@pytest.fixture
def scored(monkeypatch):
    """The batches that leave the teacher's stage."""
    batches, call = [], Teacher.__call__
    monkeypatch.setattr(Teacher, "__call__", lambda *given: batches.append(result := call(*given)) or result)
    return batches


def assert_scored_by(folder, data, prompt_of, temperature=1.0):
    model, checked = AutoModelForCausalLM.from_pretrained(folder), 0
    for row in data.batch["teacher_mask"].any(1).nonzero()[:, 0].tolist():
        prompt, mask = prompt_of(data.non_tensor_batch["example"][row]), data.batch["teacher_mask"][row].bool()
        reply = data.batch["responses"][row][mask]
        logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1, : len(tiny.VOCABULARY)]
        expected = (logits / temperature).log_softmax(-1).gather(1, reply[:, None])[:, 0]
        torch.testing.assert_close(data.batch["teacher_log_probs"][row][mask], expected, atol=1e-4, rtol=0)
        checked += 1
    assert checked


def test_a_teacher_scores_the_students_ids_at_its_temperature_and_is_learned(train, teacher, scored):
    run = train(
        "algorithm=distill", f"teacher.path={teacher}", "rollout.temperature=0.8", "trainer.steps=30", "actor.lr=3e-3"
    )
    assert_scored_by(teacher, scored[0][0], lambda example: example.prompt.ids.tolist(), 0.8)
    gaps = series(run, "teacher/kl")
    assert sum(gaps[-4:]) / 4 < 0.7 * gaps[0]


def test_with_a_teacher_records_need_only_a_prompt(train, teacher, tmp_path):
    bare = tiny.write_jsonl(tmp_path / "bare.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows()])
    common = "algorithm=distill", f"teacher.path={teacher}"
    assert_same_weights(train(*common, f"data.train_files={bare}"), train(*common))


def test_an_identical_teacher_teaches_nothing(train, model_dir):
    run = train("algorithm=distill", f"teacher.path={model_dir}", "rollout.n=1", "trainer.steps=1")
    assert abs(series(run, "teacher/kl")[0]) < 1e-6
    assert series(run, "actor/grad_norm")[0] < 1e-5


@pytest.mark.parametrize("lora", [0, 2])
def test_without_one_the_starting_model_is_shown_the_label(train, model_dir, scored, tmp_path, lora):
    chat = [{"role": "system", "content": "one"}, {"role": "user", "content": "say cat"}]
    rows = [{"prompt": "say red", "answer": "red"}, {"prompt": chat, "answer": "cat"}, {"prompt": "say dog"}]
    data = f"data.train_files={tiny.write_jsonl(tmp_path / 'some.jsonl', rows)}"
    train("algorithm=distill", HINT, data, rewards("constant"), f"model.lora_rank={lora}", "data.prompts_per_step=3")
    tokenizer, last = AutoTokenizer.from_pretrained(model_dir), scored[-1][0]
    texts = {"red": "<s> user say red now red", "cat": "<s> system one <eot> user say cat now cat"}

    def hinted(example):
        return tokenizer.encode(f"{texts[example.record.answer]} <eot> assistant", add_special_tokens=False)

    assert_scored_by(model_dir, last, hinted)
    assert last.batch["teacher_mask"].any(1).sum() == 16
    assert all(e.prompt == p for e, p in zip(*map(last.non_tensor_batch.get, ("example", "prompt")), strict=True))


def test_it_adds_to_a_reward_and_leaves_oracles_out(train, teacher, scored):
    one = "trainer.steps=1", f"teacher.path={teacher}"
    plain = series(train("trainer.steps=1"), "actor/loss")[0]
    added = [series(train(*one, *coef), "actor/loss")[0] - plain for coef in ([], ["teacher.coef=3"])]
    assert added[1] == pytest.approx(3 * added[0], rel=1e-4)
    assert abs(added[0]) > 0.01
    data = scored[0][0]
    assert data.batch["teacher_mask"].any(1).tolist() == (~data.non_tensor_batch["is_oracle_row"]).tolist()


def test_a_teacher_may_move_but_not_change(train, teacher, model_dir, tmp_path):
    whole = train("algorithm=distill", f"teacher.path={teacher}")
    train("algorithm=distill", f"teacher.path={teacher}", "trainer.steps=1", folder="run")
    with pytest.raises(InputError, match="the teacher changed"):
        train("algorithm=distill", f"teacher.path={model_dir}", folder="run")
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert_same_weights(train("algorithm=distill", f"teacher.path={moved}", folder="run"), whole)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("tokenizer.json", '"red"', '"rouge"', "has other token ids"),
        ("chat_template.jinja", "<eot>", "</s>", "</s>, and model.path with <eot>"),
        ("config.json", "1024", "8", "exceed its 8 positions"),
    ],
)
def test_a_teacher_that_would_mislead_is_refused(train, model_dir, tmp_path, file, old, new, message):
    other = shutil.copytree(model_dir, tmp_path / "other")
    (other / file).write_text((other / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        train("algorithm=distill", f"teacher.path={other}")


@pytest.mark.parametrize(("hint", "message"), [("Try hard.", "does not show the label"), ("{{ x }}", "not Jinja")])
def test_a_hint_must_show_the_label(train, hint, message):
    with pytest.raises(InputError, match=message):
        train("algorithm=distill", f"teacher.hint='{hint}'")
