"""Whole jobs on the GPU's locked packages, with vLLM's own wheel."""

import json

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import ROOT, series

pytestmark = pytest.mark.gpu
EAGER_VLLM = ("rollout=vllm", "rollout.engine_kwargs.enforce_eager=true")  # compiling takes minutes
SHAPE = {"hidden_size": 128, "head_dim": 64, "tie_word_embeddings": True}


@pytest.fixture
def job(base, tmp_path):
    """The arguments that train a tiny Qwen3, with no setting for the hardware."""
    model = tiny.save_model(tmp_path / "model", "qwen3", **SHAPE)
    return [
        "-m",
        "orarl.main",
        *base,
        f"model.path={model}",
        "model.dtype=auto",
        f"trainer.output_dir={tmp_path / 'run'}",
    ]


def steps_of(folder):
    return len(series(RunFolder(folder / "run"), "actor/rows"))


def test_a_t4_trains_in_float16_and_decodes_in_graphs(run_on, job, tmp_path):
    output = run_on(*job, "model.lora_rank=4", card="T4")
    assert "in float16, with the backend cuda" in output
    assert "our own engine, in CUDA graphs" in output
    assert steps_of(tmp_path) == 3


def test_two_cards_are_both_used_by_one_vllm_with_tensor_parallelism(run_on, job, tmp_path):
    output = run_on(*job, *EAGER_VLLM, "rollout.tensor_parallel=2", cards=2)
    assert "Training on 2 ranks" in output
    assert steps_of(tmp_path) == 3


def test_vllm_trains_an_adapter_and_then_scores_in_the_same_process(run_on, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3", **SHAPE)
    settings = {"rollout": "vllm", "rollout.engine_kwargs": {"enforce_eager": True}, "rollout.max_new_tokens": 6}
    training = settings | {"model.lora_rank": 8, "trainer.steps": 3}
    script = f"""
import orarl
rows = {tiny.rows()!r}
run = orarl.train({str(model)!r}, rows, algorithm="orarl", output_dir={str(tmp_path / "run")!r}, settings={training!r})
settings = {settings!r} | {{"model.dtype": "bfloat16"}}
result = orarl.score(run.model, rows, output_dir={str(tmp_path / "scored")!r}, settings=settings)
"""
    run_on("-c", script)
    assert steps_of(tmp_path) == 3
    assert json.loads((tmp_path / "scored" / "evaluation.json").read_text())["rows"] == 12


def test_the_plan_of_a_cut_qwen3_4b_holds_and_a_token_takes_few_launches(run_on):
    pytest.importorskip("simulated_gpu", reason="only a simulated card counts its launches")
    output = run_on(
        ROOT / "scripts/benchmarks/memory/on_gpu.py",
        "lora",
        "rollout=transformers",
        "--layers=4",
        "--json",
        card="4090",
    )
    counts = json.loads(output.splitlines()[-1])
    assert counts["allocated_gb"] <= counts["planned_gb"] < 1.5 * counts["allocated_gb"]
    assert counts["launches_per_token"] < 50
    assert counts["waits_per_update"] < 5
