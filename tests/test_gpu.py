"""The CUDA paths. Needs only torch, transformers, peft and pytest: pytest --noconftest tests/test_gpu.py"""

import copy

import pytest
import torch

from orarl.config.schema import ActorConfig, Config
from orarl.workers.model.head import Distribution
from orarl.workers.model.loading import make_policy
from orarl.workers.model.optimizer import Optimizer
from orarl.workers.model.policy import Group
from orarl.workers.model.weights import ShardedWeights, Weights
from orarl.workers.rollout.transformers_engine import TransformersEngine
from tests import tiny
from tests.workers.test_policy import SHARED, make_groups, row_by_row
from tests.workers.test_sampling import SAMPLING, requests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@pytest.fixture(params=[Weights, ShardedWeights])
def place(request, tmp_path):
    if request.param is ShardedWeights:
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield lambda model, dtype: request.param(make_policy(copy.deepcopy(model)), torch.device("cuda", 0), dtype)
    if request.param is ShardedWeights:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_log_probs_gradients_and_sampling_match_the_cpu(place, kind, dtype):
    model, limit = tiny.make_model(kind, **SHARED[kind]).eval(), TOLERANCE[dtype]
    weights = place(model, dtype)
    engine = TransformersEngine(weights, Config(), tiny.make_tokenizer().decode)
    with engine.awake():
        done = engine.generate(requests(), SAMPLING)
    expected, _ = row_by_row(model, [Group(r.prompt, [c.ids]) for r, c in zip(requests(), done, strict=True)], 0.6)
    assert (torch.tensor([value for c in done for value in c.log_probs]) - expected).abs().mean() < limit

    ours, (theirs, _) = weights.policy.score(make_groups(), Distribution()).log_probs, row_by_row(model, make_groups())
    assert (ours.cpu() - theirs).abs().mean() < limit
    for log_probs in (ours, theirs):
        log_probs.mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()
    assert Optimizer(weights, ActorConfig()).step(1e-3) == pytest.approx(norm, rel=limit)
