"""The transformers engine samples what the plain model would, however its rows are batched."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from orarl.types import Prompt
from orarl.workers.backends import Backend
from orarl.workers.backends.cpu import decode_weights, linear
from orarl.workers.model import decoding
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.rollout.interface import Request, Sampling
from orarl.workers.rollout.sampling import draw_tokens
from orarl.workers.rollout.settings import RolloutConfig
from tests.helpers import tiny
from tests.helpers.policies import PER_ROW, SHARED, row_by_row
from tests.helpers.sampling import PROMPTS, SAMPLING, engine, ids, requests

ALL_KINDS = SHARED | PER_ROW
ATTENTION_KINDS = ["llama", "gemma3_text", "qwen3_5_text"]  # full, sliding-window and linear


def flat_log_probs(completions):
    return [log_prob for completion in completions for log_prob in completion.log_probs]


def assert_plain_log_probs(model, completions):
    """Check the log-probs of the responses to `requests()` against the plain model's, row by row."""
    pairs = zip(requests(), completions, strict=True)
    rows = [ResponseGroup(request.prompt, [completion.ids]) for request, completion in pairs]
    expected, _ = row_by_row(model, rows, SAMPLING.distribution.temperature)
    assert flat_log_probs(completions) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_log_probs_are_the_plain_models_at_the_same_temperature(kind):
    model = tiny.make_model(kind, **ALL_KINDS[kind]).eval()
    assert_plain_log_probs(model, engine(model).generate(requests(), SAMPLING))


def test_greedy_is_what_transformers_generates():
    model = tiny.make_model().eval()
    greedy_requests = [Request(prompt, ()) for prompt in PROMPTS]
    completions = engine(model).generate(greedy_requests, replace(SAMPLING, greedy=True))
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = model.generate(torch.tensor(prompt.ids)[None], do_sample=False, max_new_tokens=40)
        assert completion.ids == expected[0, len(prompt.ids) :].tolist()


@pytest.fixture(scope="module")
def model():
    return tiny.make_model()


@pytest.fixture(scope="module")
def samples(model):
    return ids(engine(model).generate(requests(), SAMPLING))


def test_requests_with_other_seeds_get_other_samples(model, samples):
    assert len(set(map(tuple, samples))) > 15
    assert ids(engine(model).generate(requests(seed=1), SAMPLING)) != samples


def test_the_seed_alone_decides_a_sample_in_reverse_order(model, samples):
    assert ids(engine(model).generate(requests()[::-1], SAMPLING)) == samples[::-1]


def test_the_seed_alone_decides_a_sample_that_is_requested_alone(model, samples):
    assert ids(engine(model).generate(requests()[9:10], SAMPLING)) == samples[9:10]


def test_the_seed_alone_decides_a_sample_in_batches_of_one_row(model, samples):
    one_by_one = engine(model, RolloutConfig(max_batch_rows=1), micro_batch_tokens=1)
    assert ids(one_by_one.generate(requests(), SAMPLING)) == samples


def test_the_seed_alone_decides_a_sample_on_the_padded_path(model, samples):
    assert ids(engine(model, share_prefix=False).generate(requests(), SAMPLING)) == samples


def test_the_seed_alone_decides_a_sample_when_the_host_reads_only_every_eighth_token(model, samples):
    subject = engine(model)
    subject.weights.policy.backend.check_every = 8
    assert ids(subject.generate(requests(), SAMPLING)) == samples


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize("check_every", [1, 4])
def test_greedy_rows_that_join_a_running_batch_get_the_same_responses_in_fewer_forward_passes(kind, check_every):
    mixed_lengths = []
    for index in range(24):
        prompt = Prompt(np.random.default_rng(index).integers(3, 21, 3 + index % 9))
        mixed_lengths.append(Request(prompt, (), max_new_tokens=40 if index % 5 == 0 else 4))
    greedy = replace(SAMPLING, greedy=True, eos_ids=(), max_batch_rows=8)
    model = tiny.make_model(kind, **SHARED[kind])
    subject = engine(model)
    subject.weights.policy.backend.check_every = check_every
    forward_passes = []
    subject.weights.policy.register_forward_hook(lambda *_: forward_passes.append(1))

    refilled = subject.generate(mixed_lengths, greedy)
    padded = engine(model, share_prefix=False).generate(mixed_lengths, greedy)

    assert ids(refilled) == ids(padded)
    assert flat_log_probs(refilled) == pytest.approx(flat_log_probs(padded), abs=1e-4)
    assert len(forward_passes) < 80


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_responses_that_continue_from_different_lengths_have_the_plain_models_log_probs(kind):
    model = tiny.make_model(kind, **ALL_KINDS[kind]).eval()
    begun = [replace(request, response_ids=(5, 6, 7, 8)[: index % 5]) for index, request in enumerate(requests())]
    completions = engine(model).generate(begun, SAMPLING)
    rows = [ResponseGroup(request.context, [done.ids]) for request, done in zip(begun, completions, strict=True)]
    expected, _ = row_by_row(model, rows, SAMPLING.distribution.temperature)
    assert flat_log_probs(completions) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", [*ATTENTION_KINDS, "qwen4_text"])
def test_greedy_rows_that_share_an_instruction_get_the_padded_paths_responses_across_refills(kind):
    generator = np.random.default_rng(0)
    instruction = generator.integers(3, 21, 40)
    questions = []
    for index in range(12):
        prompt = Prompt(np.concatenate([instruction, generator.integers(3, 21, 2 + index)]))
        questions.append(Request(prompt, (), max_new_tokens=20 if index % 4 == 0 else 3))
    greedy = replace(SAMPLING, greedy=True, eos_ids=(), max_batch_rows=6)
    model = tiny.make_model(kind, **SHARED[kind])
    shared = engine(model).generate(questions, greedy)
    padded = engine(model, share_prefix=False).generate(questions, greedy)
    assert ids(shared) == ids(padded)
    assert flat_log_probs(shared) == pytest.approx(flat_log_probs(padded), abs=1e-4)


def test_a_decode_step_reads_each_prompt_once_and_no_row_that_has_ended(monkeypatch):
    subject = engine(tiny.make_model(num_hidden_layers=1))
    backend = subject.weights.policy.backend
    attend = backend.attend_with_lse
    key_shapes = []

    def recording(query, key, *others):
        key_shapes.append((key.shape[0], key.shape[2]))
        return attend(query, key, *others)

    monkeypatch.setattr(backend, "attend_with_lse", recording)
    one_long = [Request(PROMPTS[0], (sample,), max_new_tokens=30 if sample == 3 else 5) for sample in range(8)]
    subject.generate(one_long, replace(SAMPLING, eos_ids=()))
    *_, suffixes, prefixes = key_shapes
    assert suffixes == (1, 29)
    assert prefixes == (1, PROMPTS[0].length)


def test_responses_are_collected_as_they_end():
    lengths = []
    for ended in engine(tiny.make_model()).stream(requests(), SAMPLING):
        if ended:
            (length,) = {len(completion.ids) for _, completion in ended}
            lengths.append(length)
    assert len(lengths) > 3
    assert lengths == sorted(lengths)


@pytest.mark.parametrize("kind", ATTENTION_KINDS)
@pytest.mark.parametrize("width_multiple", [1, 4])
def test_a_kv_cache_that_grows_often_gives_the_padded_paths_samples(kind, width_multiple, monkeypatch):
    monkeypatch.setattr(Backend, "decode_width_multiple", width_multiple)
    monkeypatch.setattr(decoding, "GROWTH", 1)
    model = tiny.make_model(kind, **SHARED[kind])
    shared = engine(model, share_prefix=True).generate(requests(), SAMPLING)
    padded = engine(model, share_prefix=False).generate(requests(), SAMPLING)
    assert ids(shared) == ids(padded)
    assert flat_log_probs(shared) == pytest.approx(flat_log_probs(padded), abs=1e-4)


@pytest.mark.parametrize("library", ["mkl", "onednn"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "starcoder2", "qwen3_5_text"])
def test_packed_weights_serve_any_number_of_rows_and_end_with_their_rollout(kind, library, monkeypatch):
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("needs MKL and oneDNN")
    monkeypatch.setattr(linear, "packing_library", lambda dtype: library)
    monkeypatch.setattr(decode_weights, "PACK_AFTER", {library: 2})
    monkeypatch.setattr(decode_weights, "MIN_PACKED_SIDE", 20)
    product = decode_weights.JoinedLinear._product
    row_counts = set()

    def counting_product(joined, inputs):
        if joined.packed_for:
            row_counts.add(len(inputs))
        return product(joined, inputs)

    monkeypatch.setattr(decode_weights.JoinedLinear, "_product", counting_product)
    before = tiny.make_model(kind, **SHARED[kind]).eval()
    after = tiny.make_model(kind, **SHARED[kind]).eval()
    for parameter in after.parameters():
        parameter.data += torch.randn_like(parameter) / 20

    subject = engine(before)
    for model in (before, after):
        subject.weights.policy.model.load_state_dict(model.state_dict())
        assert_plain_log_probs(model, subject.generate(requests(), SAMPLING))
    assert len(row_counts) > 5


def test_samples_end_on_every_eos_a_stop_string_or_the_limit():
    sampling = Sampling(9, Distribution(), (tiny.EOS, tiny.EOT), stop=("cat",))
    completions = engine(tiny.make_model(initializer_range=0.02)).generate(requests() + requests(1), sampling)
    truncated = [completion.ids for completion in completions if completion.truncated]
    ended = [completion.ids for completion in completions if not completion.truncated]
    endings = {tiny.EOS, tiny.EOT, tiny.VOCABULARY.index("cat")}
    assert {row[-1] for row in ended} == endings
    assert {len(row) for row in truncated} == {9}
    assert all(endings.isdisjoint(row[:-1]) for row in ended)
    assert all(endings.isdisjoint(row) for row in truncated)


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
    draws = 20000
    logits = torch.tensor([0.4, 0.05, 0.25, 0.1, 0.2]).log().expand(draws, -1)
    generators = [np.random.default_rng(0)] * draws
    tokens, log_probs = draw_tokens(logits, replace(SAMPLING, distribution=distribution), generators)
    counts = Counter(tokens.tolist())
    assert [counts[token] / draws for token in range(5)] == pytest.approx(expected, abs=0.012)
    torch.testing.assert_close(log_probs.exp(), torch.tensor(expected)[tokens])
