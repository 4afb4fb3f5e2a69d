"""Questions on one document or clip compute it once, and train as if each had computed it for itself."""

import numpy as np
import pytest

from orarl.algorithm.prefix_groups import PrefixGroup, common_prefix_length, find_prefix_groups
from orarl.data.samplers import Together
from orarl.types import Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.model import policy
from orarl.workers.model.packing import count_tokens
from tests.helpers import tiny, tiny_vision
from tests.helpers.policies import SHARED
from tests.helpers.runs import assert_same_training, series

SYSTEM_TOKENS = 5
DOCUMENT_TOKENS = 100


def make_questions(document, count):
    """Return prompts that are a system prompt, one document, and two more tokens."""
    text = np.random.default_rng(document).integers(10, 99, DOCUMENT_TOKENS)
    return [Prompt(np.concatenate([np.arange(SYSTEM_TOKENS), text, [100 + index, 7]])) for index in range(count)]


@pytest.fixture
def pack_sizes(monkeypatch):
    """The tokens of each packed forward pass, from now on."""
    sizes = []
    run_pack = policy.SharedPrefixPolicy._run_pack

    def recording_run_pack(self, segments, n_scored=0):
        sizes.append(count_tokens(segments))
        return run_pack(self, segments, n_scored)

    monkeypatch.setattr(policy.SharedPrefixPolicy, "_run_pack", recording_run_pack)
    return sizes


@pytest.fixture
def two_ranks():
    group = WorkerGroup()
    group.world_size = 2
    return group


@pytest.fixture
def interleaved_questions():
    """Three questions on each of two documents, which take turns."""
    prompts = []
    for pair in zip(make_questions(0, 3), make_questions(1, 3), strict=True):
        prompts.extend(pair)
    return prompts


@pytest.mark.parametrize("convert", [tuple, list, np.array, str])
def test_a_common_prefix_ends_at_the_first_difference(convert):
    sequences = [convert([1, 2, 3, 4]), convert([1, 2, 3, 5]), convert([1, 2, 6, 4])]
    assert common_prefix_length(sequences) == (len("[1, 2, ") if convert is str else 2)


@pytest.mark.parametrize("convert", [tuple, np.array])
def test_a_common_prefix_ends_with_the_shortest_sequence(convert):
    assert common_prefix_length([convert([1, 2, 3]), convert([1, 2])]) == 2


def test_prefix_groups_come_in_order_of_first_appearance(interleaved_questions):
    prefix_length = SYSTEM_TOKENS + DOCUMENT_TOKENS
    assert find_prefix_groups([*interleaved_questions, *make_questions(2, 1)]) == [
        PrefixGroup(make_questions(0, 3), prefix_length),
        PrefixGroup(make_questions(1, 3), prefix_length),
        PrefixGroup(make_questions(2, 1), 0),
    ]


@pytest.mark.parametrize(
    ("kind", "keep_prefill_tokens", "max_suffix_tokens", "max_document_passes"),
    [("llama", "null", 4096, 3), ("llama", 0, 100, 5), ("qwen3_5_text", "null", 100, 3)],
)
def test_a_document_is_computed_once_for_its_questions(
    train, tmp_path, pack_sizes, monkeypatch, kind, keep_prefill_tokens, max_suffix_tokens, max_document_passes
):
    monkeypatch.setattr(policy, "MAX_SUFFIX_TOKENS", max_suffix_tokens)
    document_tokens = 300
    document = " ".join(np.random.default_rng(0).choice(tiny.WORDS, document_tokens))
    rows = [row | {"prompt": f"{document} {row['prompt']}"} for row in tiny.rows(4)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    settings = [
        f"model.path={tiny.save_model(tmp_path / 'model', kind, **SHARED[kind])}",
        f"data.train_files={path}",
        f"data.val_files={path}",
        "trainer.steps=1",
        "actor.micro_batch_tokens=100",
        "actor.lr=1e-3",
    ]

    run = train(*settings, f"actor.keep_prefill_tokens={keep_prefill_tokens}")
    assert sum(size > document_tokens for size in pack_sizes) <= max_document_passes
    assert max(pack_sizes) < 2 * document_tokens
    padded_run = train(*settings, "actor.share_prefix=false")
    assert_same_training(run, padded_run)
    assert run.answers(0) == padded_run.answers(0)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_a_clip_is_computed_once_for_its_questions(train, tmp_path, pack_sizes, kind):
    clip = str(tiny_vision.write_clip(tmp_path / "a.mp4", np.arange(40) / 10))
    rows = [
        {"prompt": f"Look at the clip. {question}", "answer": "a b", "task": "extractive_qa", "video": clip}
        for question in ("Who?", "When?", "Why so?", "How")
    ]
    settings = [
        f"model.path={tiny_vision.save_model(tmp_path / 'model', kind)}",
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}",
        "data.val_files=null",
        "trainer.steps=1",
        "actor.lr=1e-3",
    ]

    run = train(*settings)
    assert pack_sizes[0] < 2 * series(run, "rollout/prompt_length_mean")[0]
    assert series(run, "rollout/logprob_gap")[0] < 1e-4
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))


class TestDrawingTogether:
    """Nine documents with five questions each, drawn four at a time for four epochs."""

    def make_sampler(self, seed=0):
        prompts = [prompt for document in range(9) for prompt in make_questions(document, 5)]
        return Together(prompts, 4, seed=seed)

    @pytest.fixture
    def draws(self):
        sampler = self.make_sampler()
        return [sampler.draw(4) for _ in range(45)]

    def test_an_epoch_has_each_question_once(self, draws):
        for epoch in np.reshape(draws, (4, 45)):
            assert sorted(epoch) == list(range(45))

    def test_most_steps_are_on_one_document(self, draws):
        documents_by_step = [{index // 5 for index in draw} for draw in draws]
        assert sum(len(documents) == 1 for documents in documents_by_step) >= 30

    def test_a_resumed_sampler_goes_on_with_the_same_draws(self, draws):
        sampler = self.make_sampler()
        sampler.load_state_dict({"taken": 80})
        assert sampler.draw(4) == draws[20]

    def test_another_seed_gives_other_draws(self, draws):
        assert self.make_sampler(seed=1).draw(4) != draws[0]
