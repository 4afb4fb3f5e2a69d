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
from tests.helpers import tiny
from tests.helpers.runs import USER_CODE, assert_same_training, groups, responses, series, weights


def test_the_optimiser_is_torchs_adamw_with_a_clip():
    ours, theirs, ids = tiny.make_model(), tiny.make_model(), torch.arange(20)[None]
    optimizer = Optimizer(
        Weights(tiny.make_policy(ours, share_prefix=False), torch.device("cpu"), torch.float32),
        ActorConfig(weight_decay=0.1),
    )
    plain = torch.optim.AdamW(theirs.parameters(), lr=1e-3, weight_decay=0.1)
    for scale in (10, 0.01, 1):
        (theirs(ids, labels=ids).loss * scale).backward()
        # One gradient for both: near 0, Adam would magnify the rounding in which two backward passes differ.
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad.clone()
        assert optimizer.step(1e-3) == pytest.approx(
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1).item(), rel=1e-4
        )
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_sft_is_the_token_mean_cross_entropy_of_the_oracles(train, model_dir):
    run = train("algorithm=sft", "trainer.steps=1", "data.shuffle=false")
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(model_dir), tiny.make_tokenizer(), []
    for row in tiny.rows()[:4]:
        ids = tokenizer(f"user {row['prompt']} <eot> assistant {row['answer']} <eot>", return_tensors="pt").input_ids
        losses.append(model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 4, -100)).loss.item())
    assert series(run, "actor/loss") == pytest.approx([sum(losses) / 4], rel=1e-5)


def test_a_non_finite_gradient_moves_nothing_and_ends_the_run_if_it_lasts(train, model_dir):
    run = train(f"algorithm.loss={USER_CODE}:nan_loss")
    assert series(run, "actor/skipped_updates") == [1] * 3 and series(run, "actor/grad_norm") == [None] * 3
    torch.testing.assert_close(weights(run), load_file(model_dir / "model.safetensors"), atol=0, rtol=0)
    with pytest.raises(RunError, match="2 gradients in a row were not finite"):
        train(f"algorithm.loss={USER_CODE}:nan_loss", "actor.max_skipped_updates=2")


def test_small_updates_to_a_bf16_model_are_not_rounded_away(train, tmp_path):
    folder, name = tiny.save_model(tmp_path / "bf16", dtype=torch.bfloat16), "model.layers.0.mlp.up_proj.weight"
    start, moved = load_file(folder / "model.safetensors")[name].float(), {}
    for dtype in ("float32", "bfloat16"):
        run = train(
            f"model.path={folder}", f"model.dtype={dtype}", "algorithm=sft", "actor.lr=1e-6", "trainer.steps=20"
        )
        saved, state = run.checkpoints.path(20) / "tensors", {"model": {name: torch.zeros_like(start)}}
        dcp.load(state, checkpoint_id=saved, no_dist=True)
        moved[dtype] = (state["model"][name] - start).norm().item()
        stored = dcp.FileSystemReader(saved).read_metadata().state_dict_metadata.values()
        assert {tensor.properties.dtype for tensor in stored} == {torch.float32}
        assert (
            AutoModelForCausalLM.from_pretrained(run.path / "model").dtype
            == weights(run)[name].dtype
            == getattr(torch, dtype)
        )
    assert moved["bfloat16"] == pytest.approx(moved["float32"], rel=0.05) and moved["float32"] > 1e-4


def test_bf16_trains_on_the_fast_path(train):
    low, high = (train(f"model.dtype={dtype}", "trainer.steps=1") for dtype in ("bfloat16", "float32"))
    assert series(low, "rollout/logprob_gap")[0] < 0.03
    assert series(low, "actor/grad_norm") == pytest.approx(series(high, "actor/grad_norm"), rel=0.3)


@pytest.mark.parametrize("rank", [0, 4])
def test_dropout_is_off_in_every_pass(train, tmp_path, rank):
    folder = tiny.save_model(tmp_path / "gpt2", "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    run = train(
        *(f"model.path={folder}", f"model.lora_rank={rank}", "actor.gradient_checkpointing=true"),
        *("reference.kl_loss_coef=0.1", "reference.kl_reward_coef=0.1"),
    )
    first, _, last = series(run, "actor/kl")
    assert first < 1e-9 < 1e-4 < last
    assert series(run, "actor/ratio") == pytest.approx([1] * 3, abs=1e-5)


def test_the_models_own_sampling_defaults_do_not_apply(train, tmp_path):
    folder = tiny.save_model(tmp_path / "opinionated")
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "eos_token_id": [1, 2]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    run = train(
        f"model.path={folder}",
        "rollout.top_p=0.8",
        "rollout.top_k=5",
        "rollout.temperature=0.6",
        "actor.importance_cap=2",
    )
    assert len(set(responses(run)[0][1])) > 4 and max(series(run, "rollout/logprob_gap")) < 1e-5
    assert series(run, "rollout/importance_weight") == pytest.approx([1] * 3, abs=1e-5)
    assert json.loads((run.path / "model" / "generation_config.json").read_text())["top_k"] == 1


def test_masked_truncated_samples_leave_sum_and_divisor(train):
    masked = "algorithm=grpo", "rollout.mask_truncated=true", "trainer.steps=1"
    run = train(*masked)
    (step,) = run.history()[1:]
    assert 0 < step["rollout/truncated_share"] < 1 and step["rollout/length_max"] == 6
    assert step["actor/tokens"] == 32 * (step["rollout/length_mean"] - 6 * step["rollout/truncated_share"])
    assert step["actor/ratio"] == pytest.approx(1)  # a mean of ones
    (step,) = train(*masked, "rollout.max_new_tokens=1", "rollout.top_p=0.01").history()[1:]
    assert (step["rollout/truncated_share"], step["actor/loss"], step["actor/updates"]) == (1, 0, 0)


def test_padded_vocabulary_is_never_sampled(train, tmp_path):
    folder = tiny.save_model(tmp_path / "wide", vocab_size=len(tiny.VOCABULARY) + 64)
    run = train(f"model.path={folder}", "rollout.temperature=2", "entropy.loss_coef=0.1")
    assert series(run, "actor/entropy_coef") == [0.1] * 3  # 0 for a batch with any such id
    assert max(series(run, "rollout/logprob_gap")) < 1e-5 and 0.9 < max(series(run, "actor/entropy_norm")) <= 1


def test_the_entropy_bonus_raises_entropy(train):
    runs = [train("entropy.mode=exact", "trainer.steps=8", f"entropy.loss_coef={coef}") for coef in (0, 5)]
    assert series(runs[1], "actor/entropy")[-1] > series(runs[0], "actor/entropy")[-1] + 0.1


def test_several_updates_per_batch_move_the_ratio(train):
    run = train("actor.mini_batches=2", "actor.passes=2", "trainer.steps=1")
    assert series(run, "actor/updates") == [4] and series(run, "actor/clip_fraction")[0] > 0


def test_schedules():
    actor = ActorConfig(lr_schedule="linear", warmup_steps=2, min_lr_ratio=0.2)
    assert [lr_scale(actor, step, 6) for step in range(1, 9)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert lr_scale(ActorConfig(lr_schedule="cosine", schedule_steps=4), 2, 99) == pytest.approx(
        math.cos(math.pi / 8) ** 2
    )


def test_frozen_modules_stay(train, model_dir):
    start, end = load_file(model_dir / "model.safetensors"), weights(train("model.freeze=[embed_tokens,layers.0]"))
    assert {name for name in start if not torch.equal(start[name], end[name])} == {
        name for name in start if "layers.1." in name or name == "model.norm.weight"
    }


def test_the_moving_reference(train):
    follow = "reference.ema=true", "reference.ema_warmup_steps=2", "reference.ema_interval=2", "reference.ema_decay=0"
    run = train("reference.kl_loss_coef=0.1", *follow, "trainer.steps=5")
    assert [kl < 1e-9 for kl in series(run, "actor/kl")] == [True, False, True, False, True]
    assert series(run, "reference/ema_matched_share") == [1, 1]


def test_the_answer_cut_ends_a_sample_at_its_first_box(train, monkeypatch):
    decode = ModelFiles.decode  # in this test the word "dog" is spelled as a boxed answer
    monkeypatch.setattr(ModelFiles, "decode", lambda *a: [t.replace("dog", r"\boxed{{1}}") for t in decode(*a)])
    whole, cut = (train("trainer.steps=1", f"rollout.answer_cut={on}") for on in (False, True))
    texts = [[row["response"] for group in groups(run) for row in group["rows"]] for run in (whole, cut)]
    assert texts[1] == ["".join(text.partition(r"\boxed{{1}}")[:2]) for text in texts[0]] != texts[0]
    assert series(cut, "rollout/logprob_gap")[0] < 1e-5


@pytest.mark.parametrize("method", ["grpo", "dr_grpo"])
def test_leaving_out_rows_of_zero_advantage_changes_no_update(train, monkeypatch, tmp_path, method):
    rows = [row | {"answer": "never"} if number % 2 else row for number, row in enumerate(tiny.rows())]
    settings = f"algorithm={method}", f"data.train_files={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    computed, backward = [], Actor.backward
    monkeypatch.setattr(
        Actor, "backward", lambda self, data, *a: computed.append(len(data)) or backward(self, data, *a)
    )
    fast = train(*settings)
    monkeypatch.setattr(Update, "_useful", lambda self, data: data)
    assert_same_training(fast, train(*settings))
    assert sum(computed[:3]) <= sum(computed[3:]) / 2
