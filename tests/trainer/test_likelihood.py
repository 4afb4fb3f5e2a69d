"""`algorithm=likelihood`: each sample's reasoning is followed by the label."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orarl.batch import token_lists, with_rows
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import Trainer
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import assert_same_training, rewards, series

SUM = {"prompt": "2 + 5? End with <answer>number</answer>.", "answer": "7"}


@pytest.fixture(scope="module")
def merging_model(tmp_path_factory):
    """Its tokenizer spells any text, and has a token that reaches over a marker's end."""
    folder = tiny_agent.save_model(tmp_path_factory.mktemp("merging"))
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["r>9"])
    model.resize_token_embeddings(len(tokenizer))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def settings(merging_model, tmp_path):
    def make(*records):
        data = tiny.write_jsonl(tmp_path / "records.jsonl", records)
        files = f"model.path={merging_model}", f"data.train_files={data}", "data.val_files=null"
        return [*files, "algorithm=likelihood", "data.task=math", "reward.processes=0", "rollout.max_new_tokens=6"]

    return make


@pytest.mark.parametrize(
    ("record", "reply", "kept", "forced"),
    [
        (SUM, "so <answer>8</answer> or <answer>7</answer>", "so <answer", ">7</answer>"),
        (SUM, "so <answer>9</answer>", "so <answe", "r>7</answer>"),
        (SUM, "no idea", "no idea", "<answer>7</answer>"),
        (SUM, "<think><answer>?</think><answer>1", "<think><answer>?</think><answer", ">7</answer>"),
        (SUM, "<think><answer>?", "<think><answer>?", "</think><answer>7</answer>"),
        ({"prompt": "?", "answer": "3 + 4 = 7\n#### 7"}, r"é \boxed{1}", r"é \boxed", "{7}"),
    ],
)
def test_the_label_takes_the_place_of_the_first_answer(settings, tmp_path, record, reply, kept, forced):
    overrides = [*settings(record), "data.prompts_per_step=1", "rollout.n=2", f"trainer.output_dir={tmp_path / 'run'}"]
    with Trainer(load_config(overrides)) as trainer:
        files = ModelFiles(trainer.config.model.path, trainer.config.model)
        responses = [[*ids.tolist(), files.end_of_turn] for ids in files.codec.encode([reply, "x"])]
        batch = with_rows(
            trainer.score(trainer.rollout()),
            responses=responses,
            attention_mask=[[1] * len(ids) for ids in responses],
            rollout_log_probs=[[-1] * len(ids) for ids in responses],
        )
        batch = trainer.advantages(batch)
    row = token_lists(batch)[0]
    reasoning = row[: -int(batch.batch["forced_mask"][0].sum())]
    assert reasoning == responses[0][: len(reasoning)]
    assert row[-1] == files.end_of_turn
    assert files.decode([reasoning, row[len(reasoning) :]]) == [kept, forced]


def test_it_raises_the_labels_probability_and_the_fast_path_equals_the_padded(train, settings):
    common = *settings({"prompt": "?", "answer": "7", "oracle": "####7"}), "actor.importance_cap=2", "actor.lr=3e-3"
    warm = "trainer.sft_steps=6", "trainer.sft_lr=1e-2", "trainer.steps=12"
    run = train(*common, *warm)
    assert_same_training(train(*common, *warm, "actor.share_prefix=false", "actor.micro_batch_tokens=1"), run)
    probability = series(run, "likelihood/label_probability")
    assert probability[-1] > 2 * probability[0]
    assert max(series(run, "rollout/logprob_gap")) < 1e-5
    torch.testing.assert_close(series(run, "rollout/importance_weight"), [1.0] * 6, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("record", "more", "message"),
    [
        (SUM, ["data.task=extractive_qa"], "line 1: algorithm=likelihood.*data.oracle_template"),
        ({"prompt": "?"}, ["data.task=null", rewards("constant")], "line 1 has no label"),
        (SUM, ["rollout.mask_truncated=true"], "Unset rollout.mask_truncated"),
    ],
)
def test_what_it_cannot_use_is_refused(train, settings, record, more, message):
    with pytest.raises(InputError, match=message):
        train(*settings(record), *more)
