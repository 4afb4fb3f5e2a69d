"""`pytest -m gpu` runs these tests on a real card. Without one, `.ci/run` runs them on a simulated card.

That runs all the host code of torch's CUDA build, and computes values on the CPU. A *hollow* job has no values.
"""

import os
import subprocess
import sys

import pytest
import torch

from orarl.workers.backends import Backend, CudaBackend
from orarl.workers.backends.cuda import attention
from tests.helpers.cluster import environment_without_ray_token

SIMULATOR = os.environ.get("ORARL_SIMULATED_GPU")
if SIMULATOR:
    sys.modules["fla"] = None  # Its Triton kernels have no values there.


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if not SIMULATOR:
        return
    real_call = CudaBackend.attend_with_lse
    real_varlen = attention.varlen_attn

    def with_values(backend, *arguments):  # The simulated kernel checks its arguments, and gives no log-sum-exp.
        real_call(backend, *arguments)
        return Backend.attend_with_lse(backend, *arguments)

    def with_repeated_heads(query, key, value, *arguments, enable_gqa, **options):  # Only a hollow card takes that.
        repeats = query.shape[1] // key.shape[1]
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))
        return real_varlen(query, key, value, *arguments, **options)

    monkeypatch.setattr(CudaBackend, "attend_with_lse", with_values)
    monkeypatch.setattr(attention, "varlen_attn", with_repeated_heads)


@pytest.fixture
def run_on():
    """Run Python on the GPU's locked packages, and return all that it printed. A simulated card is hollow."""

    def run(*arguments, card=None, cards=1):
        command = [sys.executable]
        if SIMULATOR:
            python = os.environ["ORARL_GPU_PYTHON"]
            command = [python, SIMULATOR, "--hollow", "--card", card or "H100", "--cards", str(cards), python]
        elif torch.cuda.device_count() < cards or (card or "") not in torch.cuda.get_device_name():
            pytest.skip(f"it needs {cards} of the {card or 'same card'}")
        environment = environment_without_ray_token() | {"TORCHDYNAMO_DISABLE": "1"}
        if SIMULATOR:
            environment["VLLM_DISABLE_PYNCCL"] = "1"  # vLLM would open the real NCCL, which needs a real driver.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
        result = subprocess.run(
            [*command, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run
