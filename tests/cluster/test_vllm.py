"""vLLM against the actor. Each run is a separate process, which starts and stops any Ray that it needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from orarl.errors import InputError
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.cluster import TWO_RANKS
from tests.helpers.runs import ROOT, groups, responses, series

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")
VLLM = "rollout=vllm"
WIDE_HEADS = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.06}  # as vLLM's CPU kernels need

START_WORKER_WITHOUT_ONE_WEIGHT = """
import sys
from orarl.trainer.run.settings import load_config
from tests.helpers.runs import make_worker
from orarl.workers.weights import Weights
tensors = Weights.named_tensors
Weights.named_tensors = lambda self: (pair for pair in tensors(self) if pair[0] != "model.norm.weight")
make_worker(load_config(sys.argv[1:]), 400)
"""
TRAIN_AND_REPORT_WEIGHT_READS = """
import runpy, sys
from orarl.workers.weights import Weights
named_tensors = Weights.named_tensors
def report_and_read(self, *args, **kwargs):
    print("all weights are read", file=sys.stderr)
    return named_tensors(self, *args, **kwargs)
Weights.named_tensors = report_and_read
runpy.run_module("orarl.main", run_name="__main__")
"""
WRITE_TOP_LOG_PROBS_OF_PLAIN_VLLM = """
import json, os, sys
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_num_seqs=4,
          max_num_batched_tokens=512, max_model_len=64)
(result,) = llm.generate({"prompt_token_ids": list(range(9))}, SamplingParams(max_tokens=1, logprobs=5))
json.dump({token: value.logprob for token, value in result.outputs[0].logprobs[0].items()}, open(sys.argv[2], "w"))
"""


def text_settings(folder, tied):
    """Write a model that is hard on a sampler, and prompts that fill blocks of the prefix cache."""
    padded_vocabulary = len(tiny.VOCABULARY) + 64
    model = tiny.save_model(folder / "model", tie_word_embeddings=tied, vocab_size=padded_vocabulary, **WIDE_HEADS)
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "eos_token_id": [tiny.EOS, tiny.EOT]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    rows = [row | {"prompt": "say now " * 140 + row["prompt"]} for row in tiny.rows(4)]
    records = tiny.write_jsonl(folder / "long.jsonl", rows)
    return [f"model.path={model}", f"data.train_files={records}", "rollout.temperature=0.6", "actor.lr=3e-3"]


def media_settings(folder, *kinds):
    """Write records with video, images and text, and a model of each kind. Several kinds make a sweep."""
    records = tiny_vision.write_rows(folder)
    models = [str(tiny_vision.save_model(folder / kind, kind, wide=True)) for kind in kinds]
    return [
        f"model.path={','.join(models)}",
        f"data.train_files={records}",
        f"data.val_files={records}",
        f"reward.function={ROOT}/tests/user_rewards.py:spread",
        VLLM,
        "trainer.steps=2",
        "rollout.n=4",
    ]


def run_script(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE, text=True)


def runs_of_sweep(folder):
    return [RunFolder(path) for path in folder.iterdir()]


def assert_engine_follows_actor(run, min_distinct_responses=5):
    """Check that the engine has the actor's log-probs in every step, while the weights move and the samples vary."""
    gaps = series(run, "rollout/logprob_gap")
    print("gaps:", gaps)
    assert len(gaps) == series(run, "step")[-1]
    assert max(gaps) < 1e-3
    assert min(series(run, "actor/grad_norm")) > 0
    assert len({row["response"] for row in groups(run)[0]["rows"]}) >= min_distinct_responses


def test_a_tied_head_is_synced_and_its_export_scores_the_same_in_transformers(launch, tmp_path):
    sampling = ["rollout.top_p=0.8", "rollout.top_k=6", "actor.importance_cap=2"]
    run, _ = launch(VLLM, *text_settings(tmp_path, tied=True), *sampling, "reference.kl_loss_coef=0.01")
    assert_engine_follows_actor(run)
    assert series(run, "actor/kl")[-1] > 0.01  # the updates were large
    assert series(run, "rollout/importance_weight") == pytest.approx([1] * 3, abs=1e-3)

    launch(f"model.path={run.path / 'model'}", module="evaluate", folder="transformers")
    evaluation = json.loads((tmp_path / "transformers" / "evaluation.json").read_text())
    assert evaluation["score"] == series(run, "val/score")[-1]


def test_a_paused_response_goes_on_with_the_log_probs_of_its_whole_context(launch, tmp_path):
    run, _ = launch(VLLM, *text_settings(tmp_path, tied=True), "rollout.max_staleness=2", "actor.lr=0")
    assert series(run, "rollout/stale_share") == [0, 1, 1]
    assert max(series(run, "rollout/logprob_gap")) < 1e-3


def test_lora_is_applied_once_also_after_a_resume_on_other_workers(launch, tmp_path):
    settings = [VLLM, *text_settings(tmp_path, tied=True), "model.lora_rank=4", "actor.lr=1e-2"]
    launch(*settings, "trainer.steps=2")
    run, errors = launch(*settings, *TWO_RANKS, "trainer.steps=4")
    assert_engine_follows_actor(run)

    # verl's warnings about a machine without GPUs stay quiet.
    assert "alling back" not in errors
    assert "does not match current platform" not in errors

    # The run has stopped its Ray, whose daemons would have inherited this test's name.
    for process in psutil.process_iter(["name", "environ"]):
        if process.info["name"] in ("raylet", "gcs_server"):
            environment = process.info["environ"] or {}
            assert environment.get("PYTEST_CURRENT_TEST") != os.environ["PYTEST_CURRENT_TEST"]


def test_an_untied_head_is_synced_under_tensor_parallelism_and_stop_strings_end_responses(launch, tmp_path):
    users_loss = f"algorithm.loss={ROOT}/examples/my_method.py:weighted_reinforce"  # it imports Ray before we start it
    settings = [VLLM, *text_settings(tmp_path, tied=False), "rollout.tensor_parallel=2", "rollout.stop=[cat]"]
    run, _ = launch(*settings, *TWO_RANKS, users_loss)
    assert_engine_follows_actor(run)
    assert not list(Path("/dev/shm").glob("*cpushm*"))  # with these left, the next job could not start

    rows = [row for group in groups(run) for row in group["rows"]]
    sampled = [row["response"] for row in rows if not row["oracle"]]
    assert any(text.endswith("cat") for text in sampled)
    assert not any("cat " in text for text in sampled)


def test_a_multirun_repeats_a_seed_and_frees_its_engine(launch, tmp_path):
    launch(VLLM, *text_settings(tmp_path, tied=False), "trainer.keep_last=1,2", "-m")
    first, second = runs_of_sweep(tmp_path / "run")
    assert_engine_follows_actor(second)
    assert responses(first) == responses(second)


def test_a_sync_that_leaves_a_weight_out_is_an_error_that_names_it(base, tmp_path):
    result = run_script(START_WORKER_WITHOUT_ONE_WEIGHT, *base, VLLM, *text_settings(tmp_path, tied=True))
    assert result.returncode != 0
    assert "model.norm.weight" in result.stderr


def test_frozen_weights_are_sent_once_and_then_the_adapter_alone(base, tmp_path):
    qlora = ["model.lora_rank=4", "model.quantize=nf4", "actor.lr=1e-2"]
    settings = [*base, VLLM, *text_settings(tmp_path, tied=False), *qlora, f"trainer.output_dir={tmp_path / 'run'}"]
    errors = run_script(TRAIN_AND_REPORT_WEIGHT_READS, *settings).stderr
    assert errors.count("all weights are read") == 2, errors  # at the start, and for the export
    assert_engine_follows_actor(RunFolder(tmp_path / "run"))


def test_vllm_loads_the_merged_export(train, tmp_path):
    run = train(*text_settings(tmp_path, tied=True), "model.lora_rank=4", "actor.lr=1e-2")
    run_script(WRITE_TOP_LOG_PROBS_OF_PLAIN_VLLM, run.path / "model", tmp_path / "top.json").check_returncode()
    top = json.loads((tmp_path / "top.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(run.path / "model")
    log_probs = model(torch.arange(9)[None]).logits[0, -1].log_softmax(0)
    assert top == pytest.approx({token: log_probs[int(token)].item() for token in top}, abs=1e-3)


def test_video_image_and_text_rows_have_the_actors_log_probs(launch, tmp_path):
    settings = media_settings(tmp_path, "smolvlm", "qwen2_5_vl", "qwen3_vl")
    launch(*settings, "model.train_vision=true", "actor.lr=1e-3", "-m")
    runs = runs_of_sweep(tmp_path / "run")
    assert len(runs) == 3
    for run in runs:
        assert_engine_follows_actor(run, min_distinct_responses=3)


def test_each_family_takes_its_adapter_or_merged_weights(launch, tmp_path):
    settings = media_settings(tmp_path, "smolvlm", "qwen2_5_vl", "qwen3_5")
    launch(*settings, "model.lora_rank=4", "actor.lr=4e-2", "reference.kl_loss_coef=1e-6", "model.dtype=bfloat16", "-m")
    runs = runs_of_sweep(tmp_path / "run")
    gaps = [series(run, "rollout/logprob_gap")[-1] for run in runs]
    distances_from_start = [series(run, "actor/kl")[-1] for run in runs]
    print("gaps:", gaps, distances_from_start)
    assert len(runs) == 3
    assert max(gaps) < 0.02
    assert min(distances_from_start) > 0.02


def test_qwen3_5_has_the_actors_log_probs_in_bfloat16(launch, tmp_path):
    run, _ = launch(*media_settings(tmp_path, "qwen3_5"), "model.dtype=bfloat16")
    print("gaps:", series(run, "rollout/logprob_gap"))
    assert max(series(run, "rollout/logprob_gap")) < 0.015


@pytest.mark.skipif(torch.cuda.is_available(), reason="a limit of the CPU build")
def test_qwen3_5_in_float32_is_refused_before_its_weights_load(train, tmp_path, monkeypatch):
    monkeypatch.delattr("orarl.workers.worker.load_weights")
    with pytest.raises(InputError, match="model.dtype=bfloat16"):
        train(*media_settings(tmp_path, "qwen3_5"))


def test_qwen4_is_refused_as_vllm_would_put_dense_attention_in_its_place(launch, tmp_path):
    _, errors = launch(*media_settings(tmp_path, "qwen4"), "model.dtype=bfloat16", code=2)
    assert "rollout=transformers" in errors


def test_vision_features_reach_every_rank_of_an_engine(launch, tmp_path):
    settings = media_settings(tmp_path, "qwen3_vl")
    run, _ = launch(*settings, "model.lora_rank=2", *TWO_RANKS, "rollout.tensor_parallel=2")
    assert_engine_follows_actor(run, min_distinct_responses=3)


def test_episodes_on_two_ranks_have_the_actors_log_probs(launch, tmp_path):
    settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "model"))
    run, _ = launch(*settings, *TWO_RANKS, VLLM, "rollout.tensor_parallel=2")
    assert max(series(run, "rollout/logprob_gap")) < 1e-3
    assert min(series(run, "tools/calls_mean")) > 0.2


def test_an_agents_calls_have_the_actors_log_probs(launch, tmp_path):
    run, _ = launch(*tiny_agent.with_agent(tmp_path, tiny_agent.save_model(tmp_path / "model")), VLLM)
    assert_engine_follows_actor(run, min_distinct_responses=2)


def test_images_from_an_environment_reach_the_engine_of_each_rank(launch, tmp_path):
    run, _ = launch(*tiny_vision.painting(tmp_path, "qwen3_vl", wide=True), *TWO_RANKS, VLLM)
    assert max(series(run, "rollout/logprob_gap")) < 1e-3
    assert min(series(run, "tools/calls_mean")) > 2
