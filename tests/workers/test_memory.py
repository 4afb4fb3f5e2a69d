"""The memory plan, and what keeps a run inside it."""

import re
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.trainer import build
from orarl.workers.actor import Actor
from orarl.workers.memory.plan import USABLE_SHARE
from orarl.workers.memory.planning import plan_dry_run
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.policy import SharedPrefixPolicy
from tests.helpers import tiny
from tests.helpers.policies import SHARED
from tests.helpers.runs import ROOT, assert_same_training, assert_same_weights, series
from tests.helpers.sampling import PROMPTS, SAMPLING, engine, ids, requests


@pytest.fixture
def counts(monkeypatch):
    """The benchmark's functions."""
    monkeypatch.syspath_prepend(folder := ROOT / "scripts" / "benchmarks" / "memory")
    return runpy.run_path(folder / "counts.py")


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """A dry run on Qwen3-4B's config, with 4,000 + 512 tokens."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True, "max_position_embeddings": 32768}
    folder = tmp_path_factory.mktemp("qwen3_4b")
    with torch.device("meta"):
        tiny.make_model("qwen3", vocab_size=151936, **sizes).config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    records = tiny.write_jsonl(folder / "records.jsonl", [tiny.rows()[0] | {"prompt": "say " * 4000}])
    settings = [f"model.path={folder}", f"data.train_files={records}", "reward.processes=0", "trainer.dry_run=true"]
    return [*settings, "rollout.max_new_tokens=512", "data.max_prompt_tokens=5000"]


def planned(settings, *more):
    return next(line for line in build.dry_run(load_config([*settings, *more])).splitlines() if "Memory" in line)


def test_a_dry_run_plans_for_a_card_that_is_not_here(qwen3_4b):
    line = planned(qwen3_4b, "memory.device_gb=80", "rollout=vllm")
    assert (
        "actor.gradient_checkpointing=" in line and "workers.cpu_offload=true" in line and "32.2 GB on the host" in line
    )
    assert max(map(float, re.findall(r"([\d.]+) GB (?:sampling|updating)", line))) <= 72
    two_nodes = planned(
        qwen3_4b, "memory.device_gb=80", "workers=ray", "workers.world_size=16", "data.prompts_per_step=16"
    )
    assert "each of 16 ranks" in two_nodes and "shard_size=8" in two_nodes and "offload" not in two_nodes
    assert "faster with rollout=vllm" in two_nodes
    assert "set memory.device_gb" in planned(qwen3_4b, "workers=ray")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (
            "memory.device_gb=80 actor.gradient_checkpointing=false actor.micro_batch_tokens=20000",
            "actor.micro_batch_tokens=null",
        ),
        ("memory.device_gb=24", "model.lora_rank=16"),
        ("memory.device_gb=16 model.lora_rank=8 rollout=vllm", "rollout=transformers"),
        ("memory.device_gb=8", "model.lora_rank=16 model.quantize=nf4"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_smallest_change_that_does(qwen3_4b, settings, advice):
    with pytest.raises(InputError, match=f"It would fit with {advice}[,.]") as refusal:
        planned(qwen3_4b, *settings.split())
    changes = re.search(r"fit with (.*)\. To try anyway, set (.*)\.", str(refusal.value))
    for change in [*changes[1].split(", or with "), changes[2]]:
        assert "GB updating" in planned(qwen3_4b, *settings.split(), *change.split())


def test_every_plan_fits_and_keeps_what_the_user_set(qwen3_4b, monkeypatch):
    with build.planned(load_config(qwen3_4b)) as plan:
        setup = build.worker_setup(plan.config, plan.step.context.files, plan.training.examples, {}, plan.step)
    shape = plan_dry_run(replace(setup, memory=replace(setup.memory, device_gb=80))).estimate.job.shape
    monkeypatch.setattr("orarl.workers.memory.planning.load_model", lambda *_, **__: None)
    generator, fitted = np.random.default_rng(0), 0

    def pick(*values):
        return values[generator.integers(len(values))]

    for _ in range(300):
        own = pick(shape, shape.with_lora(16, False), shape.with_lora(16, True), replace(shape, shares_prefix=False))
        monkeypatch.setattr("orarl.workers.memory.planning.shape_of", lambda *_, own=own: own)
        lengths, tokens, checkpointing = (pick(30, 900, 20000), pick(8, 700, 9000)), pick(None, 3000), pick(None, True)
        case = replace(
            setup,
            load=replace(setup.load, prompt=lengths[0], reply=lengths[1], answered=lengths, groups=pick(8, 64)),
            memory=replace(setup.memory, device_gb=pick(8, 24, 48, 80, 141)),
            actor=replace(setup.actor, micro_batch_tokens=tokens, gradient_checkpointing=checkpointing),
            rollout=replace(setup.rollout, name=pick("vllm", "transformers")),
            workers=replace(setup.workers, name=pick("local", "ray")),
        )
        try:
            memory = plan_dry_run(case)
        except InputError:
            continue
        fitted += 1
        assert max(memory.peaks.values()) <= USABLE_SHARE * case.memory.device_gb * 1e9 + 1
        assert memory.micro_batch_tokens == (tokens or memory.micro_batch_tokens) > 0
        assert memory.estimate.checkpointing >= bool(checkpointing)
    assert 100 < fitted < 300


def test_a_run_that_cannot_fit_loads_no_weights(train, monkeypatch):
    monkeypatch.delattr("orarl.workers.worker.load_weights")
    with pytest.raises(InputError, match="a rank needs about"):
        train("memory.device_gb=1e-5")


def test_a_run_in_little_memory_is_the_same_run_and_says_how_it_fares(train, caplog):
    roomy, tight = train(), train("memory.device_gb=5e-4")
    assert "gradient_checkpointing=false" in caplog.text and "gradient_checkpointing=true" in caplog.text
    assert_same_training(roomy, tight)
    assert "on the CPU, in float32, with the backend cpu" in caplog.text
    assert all(0 < mfu < 1 for mfu in series(roomy, "perf/mfu")) and min(series(roomy, "perf/peak_gb")) > 0.1


def test_tokens_per_second_count_each_prompt_once_in_sampling_and_once_in_the_update(train):
    step = train("trainer.steps=1", "algorithm=grpo", "entropy.loss_coef=0.01").history()[-1]
    tokens = 2 * (4 * step["rollout/prompt_length_mean"] + 32 * step["rollout/length_mean"])
    assert step["perf/tokens_per_s"] * step["time/step_s"] == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_moments_on_the_host_give_the_same_weights_also_after_a_resume(train, dtype):
    settings = f"model.dtype={dtype}", "workers.cpu_offload=true"
    train(*settings, "trainer.steps=2", folder="resumed")
    assert_same_weights(train(*settings, folder="resumed"), train(settings[0]))


def fail_on_long_passes(monkeypatch, most):
    """In the backward pass, when some gradients have been added already."""

    def score(self, work, *rest, plain=SharedPrefixPolicy._score):
        def fail(_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        tokens = sum(replies.prompt.length + sum(map(len, replies.responses)) for replies in work)
        layer = self.model.get_decoder().layers[0]
        hook = layer.register_forward_hook(
            lambda _, __, output: tokens > most and output.register_hook(fail) and None or None
        )
        with hook:
            return plain(self, work, *rest)

    monkeypatch.setattr(SharedPrefixPolicy, "_score", score)


def test_an_update_that_runs_out_of_memory_is_made_in_smaller_passes_with_the_same_result(train, monkeypatch, caplog):
    whole = train()
    fail_on_long_passes(monkeypatch, 40)
    assert_same_training(train(), whole)
    assert 2 <= caplog.text.count("retried with micro-batches of") <= 5


def test_a_row_that_cannot_fit_ends_the_tries(train, monkeypatch):
    fail_on_long_passes(monkeypatch, 1)
    tries = []
    monkeypatch.setattr(Actor, "backward", lambda *given, plain=Actor.backward: tries.append(1) or plain(*given))
    with pytest.raises(torch.OutOfMemoryError):
        train()
    assert len(tries) < 6


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_our_engine_holds_a_prompt_once_and_batches_by_memory(kind, monkeypatch):
    model, batches = tiny.make_model(kind, **SHARED[kind]), []
    plain = DecodeBatch.__init__
    monkeypatch.setattr(DecodeBatch, "__init__", lambda self, *given: batches.append(self) or plain(self, *given))
    together = ids((subject := engine(model)).generate(requests(), SAMPLING))
    assert len(batches) == 1 and not any(segment.state for lane in batches[0].past for segment in lane)
    estimate = subject.setup.budgets.estimate
    room = estimate.sampling(2048, 0, 1, 5, (PROMPTS[0].length, SAMPLING.max_new_tokens)) + 1
    assert ids(engine(model, memory=room / USABLE_SHARE).generate(requests(), SAMPLING)) == together
    assert len(batches) >= 1 + 3
    for batch in batches[1:]:
        assert sum(tensor.nbytes for cache in batch.caches.values() for tensor in cache) <= room - estimate.at_rest


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3_4b", "qwen3_5_4b"])
def test_the_kernels_of_a_pass_do_not_grow_with_its_prompts_and_rows(counts, shape):
    assert len(set(counts["kernels_of"](shape))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers"), [("Qwen3-4B, LoRA and `nf4`", 36), ("`paper_9b`, 8 ranks", 4)])
def test_the_plan_is_within_15_percent_of_the_tensors_that_a_step_makes(counts, name, layers):
    cells = counts["on_gpu"](counts["ON_GPU"][name]._replace(layers=layers))
    pairs = [tuple(map(float, cell.split(" / "))) for cell in cells if " / " in cell]
    assert max(planned for planned, _ in pairs) == pytest.approx(max(counted for _, counted in pairs), rel=0.15)
