"""Questions on one document or clip compute it once, and train as if each had computed its own."""

import numpy as np
import pytest

from orarl.algorithm.prefix_groups import families
from orarl.data.samplers import Together
from orarl.types import Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.model.policy import SharedPrefixPolicy
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import assert_same_training, series
from tests.helpers.policies import SHARED


def questions(document, count, length=100):
    text = np.random.default_rng(document).integers(10, 99, length)
    return [Prompt(np.concatenate([np.arange(5), text, [100 + number, 7]])) for number in range(count)]


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass over prompts or replies."""
    counts, run = [], SharedPrefixPolicy._run_pack
    monkeypatch.setattr(
        SharedPrefixPolicy,
        "_run_pack",
        lambda self, parts, *more: counts.append(sum(map(len, parts))) or run(self, parts, *more),
    )
    return counts


@pytest.mark.parametrize(
    ("kind", "kept", "longest"), [("llama", "null", 4096), ("llama", 0, 100), ("qwen3_5_text", "null", 100)]
)
def test_a_document_is_computed_once(train, tmp_path, computed, monkeypatch, kind, kept, longest):
    monkeypatch.setattr("orarl.workers.model.policy.MAX_SUFFIX_TOKENS", longest)
    document = " ".join(np.random.default_rng(0).choice(tiny.WORDS, 300))
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [row | {"prompt": f"{document} {row['prompt']}"} for row in tiny.rows(4)]
    )
    settings = (
        f"model.path={tiny.save_model(tmp_path / 'model', kind, **SHARED[kind])}",
        f"data.train_files={path}",
        f"data.val_files={path}",
    )
    settings += "trainer.steps=1", "actor.micro_batch_tokens=100", "actor.lr=1e-3"
    run = train(*settings, f"actor.keep_prefill_tokens={kept}")
    assert sum(count > 300 for count in computed) <= (3 if kept else 5) and max(computed) < 600
    assert_same_training(run, padded := train(*settings, "actor.share_prefix=false"))
    assert run.answers(0) == padded.answers(0)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_a_clip_is_computed_once(train, tmp_path, computed, kind):
    clip = str(tiny_vision.write_clip(tmp_path / "a.mp4", np.arange(40) / 10))
    rows = [
        {"prompt": f"Look at the clip. {question}", "answer": "a b", "task": "extractive_qa", "video": clip}
        for question in ("Who?", "When?", "Why so?", "How")
    ]
    settings = (
        f"model.path={tiny_vision.save_model(tmp_path / 'model', kind)}",
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}",
    )
    settings += "trainer.steps=1", "data.val_files=null", "actor.lr=1e-3"
    run = train(*settings)
    assert (
        computed[0] < 2 * series(run, "rollout/prompt_length_mean")[0] and series(run, "rollout/logprob_gap")[0] < 1e-4
    )
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))


def test_families_go_to_one_rank_unless_others_would_idle():
    first, second, group = questions(0, 3), questions(1, 3), WorkerGroup()
    mixed, group.world_size = [prompt for pair in zip(first, second, strict=True) for prompt in pair], 2
    assert families([*mixed, *questions(2, 1)]) == [(first, 105), (second, 105), (questions(2, 1), 0)]
    assert group.spread(mixed) == [0, 1] * 3 and sorted(group.spread(questions(0, 4))) == [0, 0, 1, 1]


def test_a_draw_keeps_questions_together_and_has_each_once_an_epoch():
    owners = [document for document in range(9) for _ in range(5)]
    prompts = [prompt for document in range(9) for prompt in questions(document, 5)]
    sampler = Together(prompts, 4, seed=0)
    steps = [sampler.draw(4) for _ in range(45)]
    for epoch in np.reshape(steps, (4, 45)):
        assert sorted(epoch) == list(range(45))
    assert sum(len({owners[index] for index in step}) == 1 for step in steps) >= 30
    (again := Together(prompts, 4, seed=0)).load_state_dict({"taken": 80})
    assert again.draw(4) == steps[20] != Together(prompts, 4, seed=1).draw(4)
