"""vLLM against the actor. Each run is a process of its own, and under Ray it starts and stops its own Ray."""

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
from tests.cluster.conftest import TWO_RANKS
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import ROOT, groups, responses, series

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.06}  # vLLM's CPU kernels need heads this wide


@pytest.fixture
def settings(tmp_path):
    """A model that is hard on a sampler, with prompts that fill blocks of the prefix cache."""

    def make(tied):
        folder = tiny.save_model(
            tmp_path / "model", tie_word_embeddings=tied, vocab_size=len(tiny.VOCABULARY) + 64, **SHAPE
        )
        defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "eos_token_id": [tiny.EOS, tiny.EOT]}
        (folder / "generation_config.json").write_text(json.dumps(defaults))
        rows = [row | {"prompt": "say now " * 140 + row["prompt"]} for row in tiny.rows(4)]
        data = tiny.write_jsonl(tmp_path / "long.jsonl", rows)
        return (
            "rollout=vllm",
            f"model.path={folder}",
            f"data.train_files={data}",
            "rollout.temperature=0.6",
            "actor.lr=3e-3",
        )

    return make


def assert_in_step(run, distinct=4):
    gaps = series(run, "rollout/logprob_gap")
    print("gaps:", gaps)
    assert max(gaps) < 1e-3 and len(gaps) == series(run, "step")[-1] and min(series(run, "actor/grad_norm")) > 0
    assert len({row["response"] for row in groups(run)[0]["rows"]}) > distinct


def test_a_tied_head_and_its_export(launch, settings, tmp_path):
    run, _ = launch(
        *settings(tied=True),
        "rollout.top_p=0.8",
        "rollout.top_k=6",
        "actor.importance_cap=2",
        "reference.kl_loss_coef=0.01",
    )
    assert_in_step(run)
    assert series(run, "actor/kl")[-1] > 0.01  # the updates were large
    assert series(run, "rollout/importance_weight") == pytest.approx([1] * 3, abs=1e-3)
    launch(f"model.path={run.path / 'model'}", module="evaluate", folder="transformers")
    assert (
        json.loads((tmp_path / "transformers" / "evaluation.json").read_text())["score"] == series(run, "val/score")[-1]
    )


def test_lora_is_applied_once_also_after_a_resume_on_other_workers(launch, settings):
    lora = *settings(tied=True), "model.lora_rank=4", "actor.lr=1e-2"
    launch(*lora, "trainer.steps=2")
    run, errors = launch(*lora, *TWO_RANKS, "trainer.steps=4")
    assert_in_step(run)
    assert "alling back" not in errors and "does not match current platform" not in errors
    daemons = [p.info for p in psutil.process_iter(["name", "environ"]) if p.info["name"] in ("raylet", "gcs_server")]
    ours = ("PYTEST_CURRENT_TEST", os.environ["PYTEST_CURRENT_TEST"])
    assert not [daemon for daemon in daemons if ours in (daemon["environ"] or {}).items()]


def test_an_untied_head_under_tensor_parallelism_with_stop_strings(launch, settings):
    own = f"algorithm.loss={ROOT}/examples/my_method.py:weighted_reinforce"  # it imports Ray before we start one
    run, _ = launch(*settings(tied=False), *TWO_RANKS, "rollout.tensor_parallel=2", "rollout.stop=[cat]", own)
    assert_in_step(run)
    assert not list(Path("/dev/shm").glob("*cpushm*"))  # the next job could not start
    sampled = [row["response"] for group in groups(run) for row in group["rows"] if not row["oracle"]]
    assert any(text.endswith("cat") for text in sampled) and not any("cat " in text for text in sampled)


def test_a_multirun_repeats_a_seed_and_frees_its_engine(launch, settings, tmp_path):
    launch(*settings(tied=False), "trainer.keep_last=1,2", "-m")
    first, second = map(RunFolder, (tmp_path / "run").iterdir())
    assert_in_step(second)
    assert responses(first) == responses(second)


def in_a_process(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE, text=True)


def test_a_sync_that_leaves_a_weight_out_is_an_error(base, settings):
    script = """
import sys
from orarl.config.loading import load_config
from tests.helpers.runs import make_worker
from orarl.workers.weights import Weights
tensors = Weights.named_tensors
Weights.named_tensors = lambda self: (pair for pair in tensors(self) if pair[0] != "model.norm.weight")
make_worker(load_config(sys.argv[1:]), 400)
"""
    errors = in_a_process(script, *base, *settings(tied=True)).stderr
    assert "vLLM did not take all of the actor's weights" in errors and "model.norm.weight" in errors


def test_frozen_weights_are_sent_once_and_then_the_adapter_alone(base, settings, tmp_path):
    script = """
import runpy, sys
from orarl.workers.weights import Weights
def spy(self, *arguments, plain=Weights.named_tensors, **options):
    print("all weights are read", file=sys.stderr)
    return plain(self, *arguments, **options)
Weights.named_tensors = spy
runpy.run_module("orarl.main", run_name="__main__")
"""
    lora = "model.lora_rank=4", "model.quantize=nf4", "actor.lr=1e-2", f"trainer.output_dir={tmp_path / 'run'}"
    errors = in_a_process(script, *base, *settings(tied=False), *lora).stderr
    assert errors.count("all weights are read") == 2, errors  # at the start, and for the export
    assert_in_step(RunFolder(tmp_path / "run"))


def test_vllm_loads_the_merged_export(train, settings, tmp_path):
    run = train(*settings(tied=True)[1:], "model.lora_rank=4", "actor.lr=1e-2")
    script = """
import json, os, sys
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_num_seqs=4,
          max_num_batched_tokens=512, max_model_len=64)
(result,) = llm.generate({"prompt_token_ids": list(range(9))}, SamplingParams(max_tokens=1, logprobs=5))
json.dump({token: value.logprob for token, value in result.outputs[0].logprobs[0].items()}, open(sys.argv[2], "w"))
"""
    in_a_process(script, run.path / "model", tmp_path / "top.json").check_returncode()
    expected = (
        AutoModelForCausalLM.from_pretrained(run.path / "model")(torch.arange(9)[None]).logits[0, -1].log_softmax(0)
    )
    top = json.loads((tmp_path / "top.json").read_text())
    assert list(top.values()) == pytest.approx(expected[list(map(int, top))].tolist(), abs=1e-3)


def with_media(folder):
    rows = tiny_vision.write_rows(folder)
    reward = f"reward.function={ROOT}/tests/user_rewards.py:spread"
    return (
        f"data.train_files={rows}",
        f"data.val_files={rows}",
        reward,
        "rollout=vllm",
        "trainer.steps=2",
        "rollout.n=4",
    )


def test_video_image_and_text_rows_have_the_actors_log_probs(launch, tmp_path):
    kinds = "smolvlm", "qwen2_5_vl", "qwen3_vl"
    models = ",".join(str(tiny_vision.save_model(tmp_path / kind, kind, wide=True)) for kind in kinds)
    launch(*with_media(tmp_path), f"model.path={models}", "model.train_vision=true", "actor.lr=1e-3", "-m")
    runs = [RunFolder(path) for path in (tmp_path / "run").iterdir()]
    assert len(runs) == len(kinds)
    for run in runs:
        assert_in_step(run, distinct=2)


def test_each_family_takes_its_adapter_or_merged_weights(launch, tmp_path):
    kinds = "smolvlm", "qwen2_5_vl", "qwen3_5"
    models = ",".join(str(tiny_vision.save_model(tmp_path / kind, kind, wide=True)) for kind in kinds)
    lora = "model.lora_rank=4", "actor.lr=4e-2", "reference.kl_loss_coef=1e-6", "model.dtype=bfloat16"
    launch(*with_media(tmp_path), f"model.path={models}", *lora, "-m")
    runs = [RunFolder(path) for path in (tmp_path / "run").iterdir()]
    gaps, moved = ([series(run, key)[-1] for run in runs] for key in ("rollout/logprob_gap", "actor/kl"))
    print("gaps:", gaps, moved)
    assert len(runs) == len(kinds) and max(gaps) < 0.02 < min(moved)


def test_qwen3_5_in_bfloat16(launch, tmp_path):
    model = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen3_5', wide=True)}"
    run, _ = launch(*with_media(tmp_path), model, "model.dtype=bfloat16")
    print("gaps:", series(run, "rollout/logprob_gap"))
    assert max(series(run, "rollout/logprob_gap")) < 0.015


@pytest.mark.skipif(torch.cuda.is_available(), reason="a limit of the CPU build")
def test_qwen3_5_in_float32_is_refused_before_its_weights_load(train, tmp_path, monkeypatch):
    model = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen3_5', wide=True)}"
    monkeypatch.delattr("orarl.workers.worker.load_weights")
    with pytest.raises(InputError, match="needs model.dtype=bfloat16"):
        train(*with_media(tmp_path), model)


def test_qwen4_is_refused_as_vllm_would_put_dense_attention_in_its_place(launch, tmp_path):
    model = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen4', wide=True)}"
    _, errors = launch(*with_media(tmp_path), model, "model.dtype=bfloat16", code=2)
    assert "rollout=transformers" in errors


def test_features_reach_every_rank_of_an_engine(launch, tmp_path):
    model = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'qwen3_vl', wide=True)}", "model.lora_rank=2"
    assert_in_step(launch(*with_media(tmp_path), *model, *TWO_RANKS, "rollout.tensor_parallel=2")[0], distinct=2)


def test_episodes_on_two_ranks(launch, tmp_path):
    settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "model"))
    run, _ = launch(*settings, *TWO_RANKS, "rollout=vllm", "rollout.tensor_parallel=2")
    assert max(series(run, "rollout/logprob_gap")) < 1e-3 and min(series(run, "tools/calls_mean")) > 0.2


def test_images_from_an_environment_reach_the_engine_of_each_rank(launch, tmp_path):
    run, _ = launch(*tiny_vision.painting(tmp_path, "qwen3_vl", wide=True), *TWO_RANKS, "rollout=vllm")
    assert max(series(run, "rollout/logprob_gap")) < 1e-3 and min(series(run, "tools/calls_mean")) > 2
