"""The GPU's locked packages, with vLLM's CUDA wheel, on a simulated card. Host code runs, and no kernel has values."""

import os
import subprocess

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import series

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("ORARL_SIMULATED_GPU" not in os.environ, reason=".ci/run sets up the simulated card"),
]


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_vllm_takes_the_weights_samples_sleeps_and_wakes(base, tmp_path, lora_rank):
    python = os.environ["ORARL_GPU_PYTHON"]
    on_simulated_card = [python, os.environ["ORARL_SIMULATED_GPU"], "--hollow"]
    model = tiny.save_model(tmp_path / "model", "qwen3", hidden_size=128, head_dim=64, tie_word_embeddings=True)
    settings = [
        f"model.path={model}",
        "model.dtype=bfloat16",
        "model.backend=cuda",
        f"model.lora_rank={lora_rank}",
        "rollout=vllm",
        "rollout.engine_kwargs.enforce_eager=true",
        f"trainer.output_dir={tmp_path / 'run'}",
    ]
    command = [*on_simulated_card, python, "-m", "orarl.main", *base, *settings]
    subprocess.run(command, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}, check=True)
    assert len(series(RunFolder(tmp_path / "run"), "actor/rows")) == 3
