"""What is decided for a GPU, with stand-ins for torch's answers about the card."""

import pytest
import torch
from transformers import AutoConfig

from orarl.errors import InputError
from orarl.workers.backends import device
from orarl.workers.rollout.vllm_engine import token_budget


@pytest.fixture
def usable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_100a"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_choosing_a_gpu_turns_off_cudnn_attention(usable_gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert device.choose_device().type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_card_that_torch_has_no_kernels_for_is_refused(usable_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    with pytest.raises(InputError, match="Tesla V100 has compute capability 7.0, and torch .* needs 7.5"):
        device.choose_device()


@pytest.mark.parametrize(
    ("native", "kind", "dtype"),
    [(True, "gemma", torch.bfloat16), (False, "llama", torch.float16), (False, "gemma", torch.float32)],
)
def test_bfloat16_is_chosen_only_where_it_is_not_emulated(usable_gpu, monkeypatch, native, kind, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert device.compute_dtype("auto", AutoConfig.for_model(kind)) == dtype


def test_a_gpu_that_torch_cannot_use_is_refused(unusable_gpu, train):
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES") as refusal:
        train()
    assert torch.__version__ in str(refusal.value)


def test_hiding_that_gpu_trains_on_the_cpu_and_says_so(unusable_gpu, train, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train("trainer.steps=1")
    assert "the CPU, in float32" in caplog.text


@pytest.mark.parametrize(("tokens", "media"), [(300, True), (50000, False)])
def test_on_cuda_vllm_keeps_its_token_budget_for_text_and_for_short_media(tokens, media):
    assert token_budget(tokens, cuda=True, media=media) == {}


@pytest.mark.parametrize(("tokens", "budget"), [(9000, 16384), (20000, 20000)])
def test_on_cuda_vllms_token_budget_is_raised_for_long_media(tokens, budget):
    assert token_budget(tokens, cuda=True, media=True)["max_num_batched_tokens"] == budget
