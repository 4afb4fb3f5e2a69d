"""The memory plan, and what keeps a run inside it."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl.errors import InputError
from orarl.trainer.build import prepare_run
from orarl.trainer.cost import step_cost
from orarl.trainer.dry_run import describe_run
from orarl.trainer.run.settings import load_config
from orarl.workers import planning
from orarl.workers.actor import Actor
from orarl.workers.memory.plan import USABLE_SHARE
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.policy import SharedPrefixPolicy
from tests.helpers import tiny
from tests.helpers.policies import SHARED
from tests.helpers.runs import assert_same_training, assert_same_weights, series
from tests.helpers.sampling import PROMPTS, SAMPLING, engine, ids, requests

QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
}


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """Return the settings of a dry run on Qwen3-4B's config, with prompts of 4,000 tokens and responses of 512."""
    folder = tmp_path_factory.mktemp("qwen3_4b")
    with torch.device("meta"):
        tiny.make_model("qwen3", **QWEN3_4B).config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    records = tiny.write_jsonl(folder / "records.jsonl", [tiny.rows()[0] | {"prompt": "say " * 4000}])
    return [
        f"model.path={folder}",
        f"data.train_files={records}",
        "algorithm=orarl",
        "data.max_prompt_tokens=5000",
        "rollout.max_new_tokens=512",
        "reward.processes=0",
        "trainer.dry_run=true",
    ]


def memory_line(*settings):
    """Return the line of a dry run that gives the memory plan."""
    lines = describe_run(load_config(list(settings))).splitlines()
    return next(line for line in lines if "Memory" in line)


def test_a_dry_run_plans_to_offload_on_one_card_that_is_not_here(qwen3_4b):
    line = memory_line(*qwen3_4b, "memory.device_gb=80", "rollout=vllm")
    peaks_gb = [float(peak) for peak in re.findall(r"([\d.]+) GB (?:sampling|updating)", line)]
    assert max(peaks_gb) <= 72
    assert "actor.gradient_checkpointing=" in line
    assert "workers.cpu_offload=true" in line
    assert "45.4 GB on the host" in line  # 32.2 GB of moments, each pinned as a power of two


def test_a_dry_run_plans_to_shard_within_each_of_two_nodes(qwen3_4b):
    two_nodes = ["workers=ray", "workers.world_size=16", "data.prompts_per_step=16"]
    line = memory_line(*qwen3_4b, "memory.device_gb=80", *two_nodes)
    assert "16 ranks" in line
    assert "workers.shard_size=8" in line
    assert "workers.cpu_offload" not in line


def test_a_dry_run_for_an_unknown_cluster_asks_for_the_cards_size(qwen3_4b):
    assert "memory.device_gb" in memory_line(*qwen3_4b, "workers=ray")


@pytest.mark.parametrize(
    ("settings", "smallest_change"),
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
def test_a_job_that_cannot_fit_is_refused_with_changes_that_do(qwen3_4b, settings, smallest_change):
    with pytest.raises(InputError) as refusal:
        memory_line(*qwen3_4b, *settings.split())
    changes = re.findall(r"[a-z_.]+=\w+(?: [a-z_.]+=\w+)*", str(refusal.value))  # each is a run of overrides
    assert changes[0] == smallest_change
    assert changes[-1].startswith("memory.device_gb=")
    for change in changes:
        assert "GB updating" in memory_line(*qwen3_4b, *settings.split(), *change.split())


def test_every_plan_fits_and_keeps_what_the_user_set(qwen3_4b, monkeypatch):
    with prepare_run(load_config([*qwen3_4b, "memory.device_gb=80"])) as prepared:
        config = prepared.worker_config()
    plain = planning.plan_dry_run(config, prepared.files).estimate.job.shape
    shapes = [plain, plain.with_lora(16, False), plain.with_lora(16, True), replace(plain, shares_prefix=False)]
    generator = np.random.default_rng(0)

    def pick(*values):
        return values[generator.integers(len(values))]

    monkeypatch.setattr(planning, "load_model", lambda *_, **__: None)
    monkeypatch.setattr(planning, "shape_of", lambda *_: pick(*shapes))
    fitted = 0
    for _ in range(300):
        prompt = pick(30, 900, 20000)
        response = pick(8, 700, 9000)
        tokens = pick(None, 3000)
        checkpointing = pick(None, True)
        case = replace(
            config,
            workload=replace(
                config.workload,
                prompt_tokens=prompt,
                response_tokens=response,
                longest_sampled=(prompt, response),
                groups=pick(8, 64),
            ),
            memory=replace(config.memory, device_gb=pick(8, 24, 48, 80, 141)),
            actor=replace(config.actor, micro_batch_tokens=tokens, gradient_checkpointing=checkpointing),
            rollout=replace(config.rollout, name=pick("vllm", "transformers")),
            workers=replace(config.workers, name=pick("local", "ray")),
        )
        try:
            plan = planning.plan_dry_run(case, prepared.files)
        except InputError:
            continue
        fitted += 1
        assert max(plan.peaks.values()) <= USABLE_SHARE * case.memory.device_gb * 1e9 + 1
        assert plan.micro_batch_tokens > 0
        if tokens:
            assert plan.micro_batch_tokens == tokens
        if checkpointing:
            assert plan.estimate.checkpointing
    assert 100 < fitted < 300


def test_a_run_that_cannot_fit_loads_no_weights(train, monkeypatch):
    monkeypatch.delattr("orarl.workers.worker.load_weights")
    with pytest.raises(InputError, match="memory.device_gb="):
        train("memory.device_gb=1e-5")


def test_a_prefix_that_all_prompts_share_counts_once_in_the_flops_and_in_the_cost_of_a_step(train, base, tmp_path):
    def measure(name, prompt_of):
        rows = [row | {"prompt": prompt_of(word)} for row, word in zip(tiny.rows(4), tiny.WORDS, strict=False)]
        settings = [f"data.train_files={tiny.write_jsonl(tmp_path / name, rows)}", "algorithm=sft", "trainer.steps=1"]
        with prepare_run(load_config([*base, *settings, f"trainer.output_dir={tmp_path / 'unused'}"])) as prepared:
            cost = step_cost(prepared.phases[0])
        run = train(*settings)
        (mfu,) = series(run, "perf/mfu")
        (seconds,) = series(run, "time/step_s")
        return mfu * seconds, cost

    shared = measure("shared.jsonl", lambda word: "say " * 200 + word)
    distinct = measure("distinct.jsonl", lambda word: word + " say" * 200)
    assert np.divide(shared, distinct) == pytest.approx([0.27, 0.27], abs=0.03)


def test_a_run_in_little_memory_is_the_same_run_and_logs_its_plan_and_its_usage(train, caplog):
    roomy = train()
    assert "actor.gradient_checkpointing=false" in caplog.text
    assert "on the CPU, in float32, with the backend cpu" in caplog.text
    assert all(0 < mfu < 1 for mfu in series(roomy, "perf/mfu"))
    assert min(series(roomy, "perf/peak_gb")) > 0.1

    tight = train("memory.device_gb=5e-4")
    assert "actor.gradient_checkpointing=true" in caplog.text
    assert_same_training(roomy, tight)


def test_tokens_per_second_count_each_prompt_once_in_sampling_and_once_in_the_update(train):
    step = train("trainer.steps=1", "algorithm=grpo", "entropy.loss_coef=0.01").history()[-1]
    tokens = 2 * (4 * step["rollout/prompt_length_mean"] + 32 * step["rollout/length_mean"])
    assert step["perf/tokens_per_s"] * step["time/step_s"] == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_moments_on_the_host_give_the_same_weights_also_after_a_resume(train, dtype):
    offloaded = [f"model.dtype={dtype}", "workers.cpu_offload=true"]
    train(*offloaded, "trainer.steps=2", folder="resumed")
    assert_same_weights(train(*offloaded, folder="resumed"), train(f"model.dtype={dtype}"))


def run_out_of_memory_above(monkeypatch, max_tokens):
    """Make larger micro-batches fail late in their backward pass, when some gradients have been added already."""
    score = SharedPrefixPolicy._score

    def fail(_gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def fail_in_backward(_module, _inputs, output):
        output.register_hook(fail)

    def score_or_fail(self, groups, *args):
        tokens = sum(group.prompt.length + sum(map(len, group.responses)) for group in groups)
        if tokens <= max_tokens:
            return score(self, groups, *args)
        with self.model.get_decoder().layers[0].register_forward_hook(fail_in_backward):
            return score(self, groups, *args)

    monkeypatch.setattr(SharedPrefixPolicy, "_score", score_or_fail)


def test_an_update_that_runs_out_of_memory_is_retried_smaller_with_the_same_result(train, monkeypatch, caplog):
    expected = train()
    run_out_of_memory_above(monkeypatch, max_tokens=40)
    assert_same_training(train(), expected)
    retries = [record for record in caplog.records if record.name == Actor.__module__]
    assert 2 <= len(retries) <= 5


def test_a_row_that_cannot_fit_ends_the_retries(train, monkeypatch, caplog):
    run_out_of_memory_above(monkeypatch, max_tokens=1)
    with pytest.raises(torch.OutOfMemoryError):
        train()
    retries = [record for record in caplog.records if record.name == Actor.__module__]
    assert len(retries) < 5


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_transformers_engine_holds_a_prompt_once_and_batches_by_memory(kind, monkeypatch):
    model = tiny.make_model(kind, **SHARED[kind])
    batches = []
    init = DecodeBatch.__init__

    def record_batch(self, *args, **kwargs):
        batches.append(self)
        init(self, *args, **kwargs)

    monkeypatch.setattr(DecodeBatch, "__init__", record_batch)
    roomy = engine(model)
    expected = ids(roomy.generate(requests(), SAMPLING))
    assert len(batches) == 1
    assert len(batches[0].consumed) == len(PROMPTS)
    # The batch has copied the prompts' KV cache, so the prompts must have let go of it.
    assert not any(segment.state for segment in batches[0].consumed)

    batches.clear()
    estimate = roomy.setup.memory.estimate
    lengths = (PROMPTS[0].length, SAMPLING.max_new_tokens)
    room_for_five_rows = estimate.sampling(2048, kept_tokens=0, prompts=1, rows=5, lengths=lengths) + 1
    tight = engine(model, memory=room_for_five_rows / USABLE_SHARE)
    assert ids(tight.generate(requests(), SAMPLING)) == expected
    assert len(batches) >= 3
    for batch in batches:
        caches = [*batch.prefix_caches.values(), *batch.suffix_caches.values()]
        cache_bytes = sum(tensor.nbytes for cache in caches for tensor in cache)
        assert cache_bytes <= room_for_five_rows - estimate.at_rest
