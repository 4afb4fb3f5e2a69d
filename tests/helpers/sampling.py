"""Sample from a tiny model with the transformers engine, without a worker around it."""

import copy
from types import SimpleNamespace

import numpy as np
import torch

from orarl.models import find_family
from orarl.models.settings import ModelConfig
from orarl.types import Prompt
from orarl.workers.memory.estimate import Estimate, Job, Workload
from orarl.workers.memory.plan import Hardware, MemoryPlan
from orarl.workers.memory.shape import shape_of
from orarl.workers.model.head import Distribution
from orarl.workers.prefills import PrefillCache
from orarl.workers.rollout.episodes import in_order
from orarl.workers.rollout.interface import EngineSetup, Request, Sampling
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.rollout.transformers_engine import TransformersEngine
from orarl.workers.weights.local import Weights
from tests.helpers import tiny

SAMPLING = Sampling(40, Distribution(temperature=0.6), eos_ids=(tiny.EOS, tiny.EOT))
PROMPTS = [Prompt(np.random.default_rng(length).integers(3, 21, length)) for length in (13, 2, 7)]


def requests(seed=0):
    """Return 8, 7 and 6 requests on the three prompts."""
    made = []
    for group, prompt in enumerate(PROMPTS):
        made += [Request(prompt, (seed, group, sample)) for sample in range(8 - group)]
    return made


class engine(TransformersEngine):
    """An engine on a copy of `model`, with a call that waits for all its responses."""

    def __init__(self, model, settings=None, micro_batch_tokens=2048, memory=1e9, device="cpu", **options):
        policy = tiny.make_policy(copy.deepcopy(model), **options)
        weights = Weights(policy, torch.device(device), torch.float32)
        shape = shape_of(model, ModelConfig(), policy.shares_prefix)
        job = Job(shape, Workload(1, 1, (1, 1)), policy.backend, 4, False)
        estimate = Estimate(job, False, False, 1)
        setup = EngineSetup(
            weights=weights,
            prefills=PrefillCache(weights, 0),
            files=SimpleNamespace(tokenizer=tiny.make_tokenizer(), family=find_family(model.config)),
            settings=settings or RolloutConfig(),
            memory=MemoryPlan(estimate, Hardware(memory, memory, 0), micro_batch_tokens, micro_batch_tokens, 0, 0),
            max_tokens=1024,
            seed=0,
            trust_remote_code=False,
        )
        super().__init__(setup)

    def stream(self, requests, sampling):
        with self.awake(sampling):
            for request_id, request in enumerate(requests):
                self.submit(request_id, request)
            yield from iter(lambda: self.collect(False), None)

    def generate(self, requests, sampling):
        return in_order(self.stream(requests, sampling))


def ids(completions):
    return [completion.ids for completion in completions]
