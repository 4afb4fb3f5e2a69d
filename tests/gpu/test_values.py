"""The `cuda` backend's values, and how often it waits for the card."""

import copy
import warnings

import pytest
import torch

from orarl.trainer.run.settings import load_config
from orarl.trainer.stages.update import with_totals
from orarl.trainer.trainer import Trainer
from orarl.workers.backends import Backend, CudaBackend, FlashBackend
from orarl.workers.backends.cuda import attention
from orarl.workers.model.head import Distribution
from tests.helpers import tiny
from tests.helpers.float16 import assert_an_overflow_is_skipped, assert_float16_follows_float32
from tests.helpers.policies import SHARED, make_groups
from tests.helpers.sampling import SAMPLING, engine, ids, requests

pytestmark = pytest.mark.gpu
KINDS = ["qwen3", "gemma4_text", "qwen3_5_text", "qwen4_text", "lfm3"]


def log_probs_and_gradient(model, backend, dtype, prefilled, checkpointing=False):
    model = copy.deepcopy(model).to("cuda" if dtype == torch.float16 else "cpu")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    policy = tiny.make_policy(model, backend, checkpointing=checkpointing)
    policy.device = model.device
    groups = make_groups()
    for index, segment in zip(
        prefilled, policy.encode([groups[i].prompt for i in prefilled]) if prefilled else (), strict=True
    ):
        groups[index] = groups[index]._replace(prefill=segment)
    log_probs = policy.score(groups, Distribution(temperature=0.7)).log_probs
    (torch.linspace(-1, 1, len(log_probs), device=model.device) * log_probs).sum().backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return log_probs.detach().cpu(), torch.cat(gradients).float().cpu()


def assert_flash_is_as_close_to_float32_as_plain_attention(kind, prefilled, checkpointing):
    model = tiny.make_model(kind, **SHARED[kind])
    exact = log_probs_and_gradient(model, Backend(), torch.float32, ())
    plain = log_probs_and_gradient(model, Backend(), torch.float16, ())
    flash = log_probs_and_gradient(model, FlashBackend(), torch.float16, prefilled, checkpointing)
    for ours, rounded, truth in zip(flash, plain, exact, strict=True):
        assert (ours - truth).norm() <= 3 * (rounded - truth).norm() < 0.1 * truth.norm()


@pytest.mark.parametrize(("prefilled", "checkpointing"), [((), False), ((0, 2, 4, 5), True)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_call_of_flash_attention_serves_the_whole_tree(kind, prefilled, checkpointing):
    assert_flash_is_as_close_to_float32_as_plain_attention(kind, prefilled, checkpointing)


def test_heads_that_are_too_wide_for_flash_attention_take_the_plain_call(monkeypatch):
    monkeypatch.setattr(attention, "MAX_HEAD_SIZE", 8)
    assert_flash_is_as_close_to_float32_as_plain_attention("gemma4_text", (0, 2), False)


@pytest.mark.parametrize("kind", KINDS)
def test_it_samples_the_same_tokens_as_the_reference_backend_on_a_cpu(kind):
    model = tiny.make_model(kind, **SHARED[kind])
    actual = engine(model, backend=CudaBackend(), device="cuda").generate(requests(), SAMPLING)
    assert ids(actual) == ids(engine(model, backend="reference").generate(requests(), SAMPLING))


def test_float16_follows_float32(train):
    assert_float16_follows_float32(train)


def test_an_overflow_skips_the_update_and_lowers_the_scale(train, monkeypatch):
    assert_an_overflow_is_skipped(train, monkeypatch)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_update_waits_for_the_card_twice_however_many_micro_batches_it_has(base, tmp_path, lora_rank):
    settings = ["model.dtype=bfloat16", f"model.lora_rank={lora_rank}", "actor.micro_batch_tokens=40", "workers=local"]
    with Trainer(load_config([*base, *settings, "data.val_files=null", f"trainer.output_dir={tmp_path}"])) as trainer:
        batch = with_totals(trainer.advantages(trainer.score(trainer.rollout())))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.workers.update(batch, 1e-3)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{warning.filename}:{warning.lineno}" for warning in caught if "called a synchronizing" in str(warning.message)
    ]
    assert len(waits) == 2, waits  # for the metrics, and for the gradient's norm
