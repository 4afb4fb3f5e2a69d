"""What is decided for a GPU, with torch's answers about the card stood in for."""

import pytest
import torch

from orarl.errors import InputError
from orarl.workers.backends import device
from orarl.workers.rollout.vllm_engine import token_budget


def test_cudnn_attention_is_off_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert device.choose_device().type == "cuda" and not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_is_chosen_only_where_it_is_not_emulated(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert device.compute_dtype("auto") == dtype


def test_a_gpu_that_torch_cannot_use_is_refused_and_the_device_is_printed(train, monkeypatch, tmp_path, caplog):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match="cannot use it.*Update the driver"):
        train()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train("trainer.steps=1")
    assert "the CPU, in float32" in caplog.text


def test_on_cuda_vllms_token_budget_is_only_ever_raised():
    assert token_budget(300, cuda=True, media=True) == token_budget(50000, cuda=True, media=False) == {}
    assert [token_budget(n, cuda=True, media=True)["max_num_batched_tokens"] for n in (9000, 20000)] == [16384, 20000]
