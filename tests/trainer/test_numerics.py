"""The numbers of an update: the optimiser, precision, masks, the sampling distribution and the reference."""

import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from orarl.errors import RunError
from orarl.models.files import ModelFiles
from orarl.trainer.schedule import lr_scale
from orarl.trainer.stages.update import Update
from orarl.workers.actor import Actor
from orarl.workers.settings import ActorConfig
from orarl.workers.weights.local import Weights
from orarl.workers.weights.optimizer import Optimizer
from orarl.workers.weights.storage import load_tensors
from tests.helpers import tiny
from tests.helpers.runs import USER_CODE, assert_same_training, groups, responses, series, weights

NAN_LOSS = f"algorithm.loss={USER_CODE}:nan_loss"
MASK_TRUNCATED = ["algorithm=grpo", "rollout.mask_truncated=true", "trainer.steps=1"]


def test_the_optimiser_equals_torchs_adamw_with_clipping():
    ours = tiny.make_model()
    theirs = tiny.make_model()
    our_weights = Weights(tiny.make_policy(ours, share_prefix=False), torch.device("cpu"), torch.float32)
    our_optimizer = Optimizer(our_weights, ActorConfig(weight_decay=0.1))
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-3, weight_decay=0.1)
    ids = torch.arange(20)[None]
    for loss_scale in (10, 0.01, 1):
        (theirs(ids, labels=ids).loss * loss_scale).backward()
        # Both get one gradient. Near 0, Adam would magnify the rounding in which two backward passes differ.
        for our_parameter, their_parameter in zip(ours.parameters(), theirs.parameters(), strict=True):
            our_parameter.grad = their_parameter.grad.clone()
        their_norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1).item()
        their_optimizer.step()
        their_optimizer.zero_grad()
        assert our_optimizer.step(1e-3) == pytest.approx(their_norm, rel=1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_the_sft_loss_is_the_token_mean_cross_entropy_of_the_oracles(train, model_dir):
    run = train("algorithm=sft", "trainer.steps=1", "data.shuffle=false")
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    tokenizer = tiny.make_tokenizer()
    losses = []
    for row in tiny.rows()[:4]:
        ids = tokenizer(f"user {row['prompt']} <eot> assistant {row['answer']} <eot>", return_tensors="pt").input_ids
        labels = ids.clone()
        labels[:, :-4] = -100  # every oracle has four tokens
        losses.append(model(ids, labels=labels).loss.item())
    assert series(run, "actor/loss") == pytest.approx([sum(losses) / 4], rel=1e-5)


def test_a_non_finite_gradient_moves_no_weight(train, model_dir):
    run = train(NAN_LOSS)
    assert series(run, "actor/skipped_updates") == [1] * 3
    assert series(run, "actor/grad_norm") == [None] * 3
    torch.testing.assert_close(weights(run), load_file(model_dir / "model.safetensors"), atol=0, rtol=0)


def test_too_many_non_finite_gradients_in_a_row_end_the_run(train):
    with pytest.raises(RunError, match=r"\b2 gradients"):
        train(NAN_LOSS, "actor.max_skipped_updates=2")


def test_small_updates_to_a_bf16_model_are_not_rounded_away(train, tmp_path):
    folder = tiny.save_model(tmp_path / "bf16", dtype=torch.bfloat16)
    name = "model.layers.0.mlp.up_proj.weight"
    start = load_file(folder / "model.safetensors")[name].float()
    distance = {}
    for dtype in ("float32", "bfloat16"):
        run = train(
            f"model.path={folder}", f"model.dtype={dtype}", "algorithm=sft", "actor.lr=1e-6", "trainer.steps=20"
        )
        checkpoint = run.checkpoints.path(20) / "tensors"
        master = torch.zeros_like(start)
        load_tensors({"model": {name: master}}, checkpoint, sharded=False)
        distance[dtype] = (master - start).norm().item()

        stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata.values()
        assert {tensor.properties.dtype for tensor in stored} == {torch.float32}
        assert weights(run)[name].dtype == getattr(torch, dtype)
        assert AutoModelForCausalLM.from_pretrained(run.path / "model").dtype == getattr(torch, dtype)
    assert distance["float32"] > 1e-4
    assert distance["bfloat16"] == pytest.approx(distance["float32"], rel=0.05)


def test_a_bf16_step_is_close_to_a_float32_one(train):
    bfloat16 = train("model.dtype=bfloat16", "trainer.steps=1")
    float32 = train("model.dtype=float32", "trainer.steps=1")
    assert series(bfloat16, "rollout/logprob_gap")[0] < 0.03
    assert series(bfloat16, "actor/grad_norm") == pytest.approx(series(float32, "actor/grad_norm"), rel=0.3)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_dropout_is_off_in_every_forward_pass(train, tmp_path, lora_rank):
    folder = tiny.save_model(tmp_path / "gpt2", "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    run = train(
        f"model.path={folder}",
        f"model.lora_rank={lora_rank}",
        "actor.gradient_checkpointing=true",
        "reference.kl_loss_coef=0.1",
        "reference.kl_reward_coef=0.1",
    )
    assert series(run, "actor/kl")[0] < 1e-9
    assert series(run, "actor/kl")[-1] > 1e-4
    assert series(run, "actor/ratio") == pytest.approx([1] * 3, abs=1e-5)


def test_the_models_sampling_defaults_are_exported_but_not_used(train, tmp_path):
    folder = tiny.save_model(tmp_path / "opinionated")
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "eos_token_id": [1, 2]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    sampling = ["rollout.top_p=0.8", "rollout.top_k=5", "rollout.temperature=0.6"]
    run = train(f"model.path={folder}", *sampling, "actor.importance_cap=2")
    _, first_group = responses(run)[0]
    assert len(set(first_group)) > 4
    assert max(series(run, "rollout/logprob_gap")) < 1e-5
    assert series(run, "rollout/importance_weight") == pytest.approx([1] * 3, abs=1e-5)
    assert json.loads((run.path / "model" / "generation_config.json").read_text())["top_k"] == 1


def test_masked_truncated_samples_leave_both_the_sum_and_the_divisor(train):
    step = train(*MASK_TRUNCATED).history()[-1]
    assert 0 < step["rollout/truncated_share"] < 1
    assert step["rollout/length_max"] == 6
    assert step["actor/tokens"] == 32 * (step["rollout/length_mean"] - 6 * step["rollout/truncated_share"])
    assert step["actor/ratio"] == pytest.approx(1)  # a mean of ones


def test_a_step_whose_samples_are_all_masked_makes_no_update(train):
    step = train(*MASK_TRUNCATED, "rollout.max_new_tokens=1", "rollout.top_p=0.01").history()[-1]
    assert step["rollout/truncated_share"] == 1
    assert step["actor/loss"] == 0
    assert step["actor/updates"] == 0


def test_ids_that_pad_the_vocabulary_are_never_sampled(train, tmp_path):
    folder = tiny.save_model(tmp_path / "wide", vocab_size=len(tiny.VOCABULARY) + 64)
    run = train(f"model.path={folder}", "rollout.temperature=2", "entropy.loss_coef=0.1")
    assert series(run, "actor/entropy_coef") == [0.1] * 3  # it would be 0 for a batch with any such id
    assert max(series(run, "rollout/logprob_gap")) < 1e-5
    assert 0.9 < max(series(run, "actor/entropy_norm")) <= 1


def test_the_entropy_bonus_raises_entropy(train):
    def final_entropy(coefficient):
        run = train("entropy.mode=exact", "trainer.steps=8", f"entropy.loss_coef={coefficient}")
        return series(run, "actor/entropy")[-1]

    assert final_entropy(5) > final_entropy(0) + 0.1


def test_several_updates_on_one_batch_move_the_ratio(train):
    run = train("actor.mini_batches=2", "actor.passes=2", "trainer.steps=1")
    assert series(run, "actor/updates") == [4]
    assert series(run, "actor/clip_fraction")[0] > 0


def test_a_linear_schedule_warms_up_decays_and_stays_at_its_floor():
    actor = ActorConfig(lr_schedule="linear", warmup_steps=2, min_lr_ratio=0.2)
    assert [lr_scale(actor, step, 6) for step in range(1, 9)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_a_cosine_schedule_follows_schedule_steps_and_not_the_runs_length():
    actor = ActorConfig(lr_schedule="cosine", schedule_steps=4)
    assert lr_scale(actor, 2, 99) == pytest.approx(math.cos(math.pi / 8) ** 2)


def test_frozen_modules_do_not_change(train, model_dir):
    start = load_file(model_dir / "model.safetensors")
    end = weights(train("model.freeze=[embed_tokens,layers.0]"))
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == {name for name in start if "layers.1." in name or name == "model.norm.weight"}


def test_the_ema_reference_catches_up_at_each_interval_after_its_warm_up(train):
    ema = ["reference.ema=true", "reference.ema_warmup_steps=2", "reference.ema_interval=2", "reference.ema_decay=0"]
    run = train("reference.kl_loss_coef=0.1", *ema, "trainer.steps=5")
    assert [kl < 1e-9 for kl in series(run, "actor/kl")] == [True, False, True, False, True]
    assert series(run, "reference/ema_matched_share") == [1, 1]


def test_the_answer_cut_ends_a_sample_at_its_first_box(train, monkeypatch):
    box = r"\boxed{{1}}"
    decode = ModelFiles.decode

    def decode_dog_as_box(*args, **kwargs):
        return [text.replace("dog", box) for text in decode(*args, **kwargs)]

    def texts(run):
        return [row["response"] for group in groups(run) for row in group["rows"]]

    def up_to_first_box(text):
        before, found, _ = text.partition(box)
        return before + found

    monkeypatch.setattr(ModelFiles, "decode", decode_dog_as_box)
    whole = train("trainer.steps=1", "rollout.answer_cut=false")
    cut = train("trainer.steps=1", "rollout.answer_cut=true")
    assert texts(cut) != texts(whole)
    assert texts(cut) == [up_to_first_box(text) for text in texts(whole)]
    assert series(cut, "rollout/logprob_gap")[0] < 1e-5


@pytest.mark.parametrize("method", ["grpo", "dr_grpo"])
def test_leaving_out_rows_of_zero_advantage_halves_the_work_and_changes_no_update(train, monkeypatch, tmp_path, method):
    records = tiny.rows()
    for record in records[1::2]:
        record["answer"] = "never"  # no sample is rewarded, so the group has no advantage
    settings = [f"algorithm={method}", f"data.train_files={tiny.write_jsonl(tmp_path / 'rows.jsonl', records)}"]
    rows_by_update = []
    backward = Actor.backward

    def count_rows(self, data):
        rows_by_update.append(len(data))
        return backward(self, data)

    monkeypatch.setattr(Actor, "backward", count_rows)
    pruned = train(*settings)
    monkeypatch.setattr(Update, "_without_zero_advantages", lambda self, data: data)
    unpruned = train(*settings)
    assert_same_training(pruned, unpruned)
    assert sum(rows_by_update[:3]) <= sum(rows_by_update[3:]) / 2
