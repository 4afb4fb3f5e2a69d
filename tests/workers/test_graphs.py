"""Decoding that is replayed from a graph gives what eager decoding gives."""

from dataclasses import replace

import pytest
import torch

from orarl.models.settings import ModelConfig
from orarl.workers.backends.cuda.graphs import fused_adapters
from orarl.workers.model import policy
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.weights import lora
from tests.helpers import tiny
from tests.helpers.graphs import GraphBackend
from tests.helpers.policies import SHARED
from tests.helpers.sampling import SAMPLING, engine, ids, requests


def assert_same_completions(actual, expected):
    assert ids(actual) == ids(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma4_text", "qwen3_5_text", "lfm3"])
def test_a_graph_samples_the_same_as_rows_end_and_the_cache_grows(kind, greedy, monkeypatch):
    monkeypatch.setattr(policy, "GRAPH_WIDTH_STEP", 16)
    monkeypatch.setattr("orarl.workers.model.decoding.GROWTH", 4)
    model = tiny.make_model(kind, **SHARED[kind])
    sampling = replace(SAMPLING, greedy=greedy)
    settings = RolloutConfig(max_batch_rows=12)
    backend = GraphBackend()
    graphed = engine(model, settings, backend=backend)
    assert graphed.uses_graphs
    actual = graphed.generate(requests(), sampling)
    assert_same_completions(actual, engine(model, settings, backend="reference").generate(requests(), sampling))
    assert backend.replays > 3 * backend.captures > 3


class StuckGraphs(GraphBackend):
    def _capture(self, function):
        output = function()
        return lambda: output


@pytest.mark.parametrize(
    ("kind", "backend", "reason"),
    [("qwen3", StuckGraphs, "log-probs are off"), ("mixtral", GraphBackend, "capture failed")],
)
def test_a_graph_that_fails_its_check_is_not_used_and_the_run_says_so(kind, backend, reason, caplog):
    model = tiny.make_model(kind, **SHARED[kind])
    model.config._experts_implementation = "eager"
    actual = engine(model, backend=backend()).generate(requests(), SAMPLING)
    assert reason in caplog.text
    assert "Decoding is eager" in caplog.text
    assert_same_completions(actual, engine(model, backend="reference").generate(requests(), SAMPLING))


@torch.no_grad()
def test_fused_adapters_equal_those_of_peft():
    model = tiny.make_model()
    lora.add_adapters(model, ModelConfig(lora_rank=2))
    layers = lora.adapted_layers(model)
    for layer in layers:
        layer.lora_B[lora.ADAPTER].weight.normal_()
    tokens = torch.arange(7)[None]
    with fused_adapters(layers):
        fused = model(tokens).logits
    torch.testing.assert_close(fused, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(layer) for layer in layers)
