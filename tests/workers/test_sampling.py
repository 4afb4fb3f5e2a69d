from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl.types import Prompt
from orarl.workers.backends import Backend
from orarl.workers.backends.cpu import linear
from orarl.workers.model import decoding
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import Replies
from orarl.workers.rollout.interface import Request, Sampling
from orarl.workers.rollout.sampling import draw_tokens
from orarl.workers.rollout.settings import RolloutConfig
from tests.helpers import tiny
from tests.helpers.policies import PER_ROW, SHARED, row_by_row
from tests.helpers.sampling import PROMPTS, SAMPLING, engine, ids, requests  # TEMPORARY


@pytest.mark.parametrize("kind", SHARED | PER_ROW)
def test_log_probs_are_the_plain_models_at_the_same_temperature(kind):
    model = tiny.make_model(kind, **(SHARED | PER_ROW)[kind]).eval()
    done = engine(model).generate(requests(), SAMPLING)
    expected, _ = row_by_row(model, [Replies(r.prompt, [c.ids]) for r, c in zip(requests(), done, strict=True)], 0.6)
    assert [value for completion in done for value in completion.log_probs] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_greedy_is_what_transformers_generates():
    model = tiny.make_model().eval()
    done = engine(model).generate(
        [Request(prompt, ()) for n, prompt in enumerate(PROMPTS)], replace(SAMPLING, greedy=True)
    )
    for prompt, completion in zip(PROMPTS, done, strict=True):
        expected = model.generate(torch.tensor(prompt.ids)[None], do_sample=False, max_new_tokens=40)
        assert completion.ids == expected[0, len(prompt.ids) :].tolist()


def test_the_seed_alone_decides_a_sample():
    model = tiny.make_model()
    together = ids(engine(model).generate(requests(), SAMPLING))
    assert len(set(map(tuple, together))) > 15
    assert ids(engine(model).generate(requests()[::-1], SAMPLING)) == together[::-1]
    assert ids(engine(model).generate(requests()[9:10], SAMPLING)) == together[9:10]
    assert ids(engine(model, RolloutConfig(max_batch_rows=1), pass_tokens=1).generate(requests(), SAMPLING)) == together
    assert ids(engine(model, share_prefix=False).generate(requests(), SAMPLING)) == together
    assert ids(engine(model).generate(requests(seed=1), SAMPLING)) != together
    subject = engine(model)
    subject.weights.policy.backend.check_every = 8  # as on CUDA, where the host looks only now and then
    assert ids(subject.generate(requests(), SAMPLING)) == together


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("check_every", [1, 4])
def test_greedy_rows_that_join_a_running_batch_get_the_same_replies_in_fewer_passes(kind, check_every):
    prompts = [Prompt(np.random.default_rng(n).integers(3, 21, 3 + n % 9)) for n in range(24)]
    asked = [Request(prompt, (), limit=40 if n % 5 == 0 else 4) for n, prompt in enumerate(prompts)]
    model, greedy = tiny.make_model(kind, **SHARED[kind]), replace(SAMPLING, greedy=True, eos_ids=(), max_batch_rows=8)
    subject, passes = engine(model), []
    subject.weights.policy.backend.check_every = check_every
    subject.weights.policy.register_forward_hook(lambda *_: passes.append(1))
    ours, theirs = subject.generate(asked, greedy), engine(model, share_prefix=False).generate(asked, greedy)
    assert ids(ours) == ids(theirs) and len(passes) < 80
    assert [c.log_probs for c in ours] == [pytest.approx(c.log_probs, abs=1e-4) for c in theirs]


def test_replies_are_collected_as_they_end():
    lengths = [
        {len(done.ids) for _, done in ended}
        for ended in engine(tiny.make_model()).stream(requests(), SAMPLING)
        if ended
    ]
    assert len(lengths) > 3 and [length for (length,) in lengths] == sorted(length for (length,) in lengths)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_narrow_lanes_that_grow_often_give_the_padded_paths_samples(kind, monkeypatch):
    monkeypatch.setattr(Backend, "lane_rows", 3)
    monkeypatch.setattr(decoding, "GROWTH", 1)
    model = tiny.make_model(kind, **SHARED[kind])
    ours, theirs = (engine(model, share_prefix=shared).generate(requests(), SAMPLING) for shared in (True, False))
    assert ids(ours) == ids(theirs)
    assert sum((c.log_probs for c in ours), []) == pytest.approx(sum((c.log_probs for c in theirs), []), abs=1e-4)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "starcoder2", "qwen3_5_text"])
def test_packed_weights_serve_any_number_of_rows_and_end_with_their_rollout(kind, monkeypatch):
    for name, value in {"ONEDNN": False, "PACK_AFTER": 2, "LEAST_PACKED_SIDE": 20}.items():
        monkeypatch.setattr(linear, name, value)
    multiply, rows = torch.ops.mkl._mkl_linear, set()
    monkeypatch.setattr(torch.ops.mkl, "_mkl_linear", lambda x, *rest: rows.add(len(x)) or multiply(x, *rest))
    models = [tiny.make_model(kind, **SHARED[kind]).eval() for _ in range(2)]
    for parameter in models[1].parameters():
        parameter.data += torch.randn_like(parameter) / 20
    subject = engine(models[0])
    for model in models:
        subject.weights.policy.model.load_state_dict(model.state_dict())
        done = subject.generate(requests(), SAMPLING)
        expected, _ = row_by_row(
            model, [Replies(r.prompt, [c.ids]) for r, c in zip(requests(), done, strict=True)], 0.6
        )
        assert sum((c.log_probs for c in done), []) == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(rows) > 5


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_decode_step_never_waits_for_the_device(kind):
    """A meta tensor has no values, so reading one on the host raises."""
    policy = tiny.make_policy(tiny.make_model(kind, **SHARED[kind])).to("meta", torch.bfloat16)
    policy.device = torch.device("meta")
    with torch.no_grad():
        decoder = policy.decoder(policy.encode(PROMPTS) * 2, 4)
        for rows in (None, None, [0, 3], None):
            tokens, _ = draw_tokens(decoder.logits, SAMPLING, [np.random.default_rng(0)] * len(decoder.logits))
            decoder.feed(tokens[: len(tokens if rows is None else rows)], rows)
    assert decoder.logits.is_meta and decoder.logits.shape == (2, len(tiny.VOCABULARY))


def test_samples_end_on_every_eos_a_stop_string_or_the_limit():
    sampling = Sampling(9, Distribution(), (tiny.EOS, tiny.EOT), stop=("cat",))
    done = engine(tiny.make_model(initializer_range=0.02)).generate(requests() + requests(1), sampling)
    endings = {tiny.EOS, tiny.EOT, tiny.VOCABULARY.index("cat")}
    assert {completion.ids[-1] for completion in done if not completion.truncated} == endings
    assert {len(completion.ids) for completion in done if completion.truncated} == {9}
    for completion in done:
        assert not endings & set(completion.ids if completion.truncated else completion.ids[:-1])


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (Distribution(), [0.4, 0.05, 0.25, 0.1, 0.2]),
        (Distribution(top_k=2), [0.4 / 0.65, 0, 0.25 / 0.65, 0, 0]),
        (Distribution(top_k=3, top_p=0.7), [0.4 / 0.65, 0, 0.25 / 0.65, 0, 0]),
        (Distribution(top_p=0.8), [0.4 / 0.85, 0, 0.25 / 0.85, 0, 0.2 / 0.85]),
        (Distribution(banned=(0, 3)), [0, 0.1, 0.5, 0, 0.4]),
    ],
)
def test_draws_follow_the_distribution(distribution, expected):
    logits = torch.tensor([0.4, 0.05, 0.25, 0.1, 0.2]).log().expand(20000, -1)
    tokens, log_probs = draw_tokens(
        logits, replace(SAMPLING, distribution=distribution), [np.random.default_rng(0)] * 20000
    )
    counts = Counter(tokens.tolist())
    assert [counts[token] / 20000 for token in range(5)] == pytest.approx(expected, abs=0.012)
    torch.testing.assert_close(log_probs.exp(), torch.tensor(expected)[tokens])
