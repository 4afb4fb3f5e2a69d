"""`rollout.max_staleness`: responses are paused, and go on after the update."""

import zlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from orarl import InputError
from orarl.data.bag import ShuffleBag
from orarl.trainer.async_rollout import AsyncRollout, Group
from orarl.trainer.prompt_loader import PromptLoader
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import Trainer
from orarl.types import Example, Prompt, Record
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, groups, series, untimed

LIMIT = 100
STALE = ["rollout.max_staleness=2", "rollout.max_new_tokens=24", "data.val_files=null", "algorithm=grpo"]


def true_length(seed):
    """One response in ten is ten times as long as the others, and one in fifty would run past the limit."""
    draw = zlib.crc32(repr(tuple(seed[:4])).encode()) % 50
    if draw == 0:
        return 2 * LIMIT
    return 90 if draw <= 5 else 9


class VersionWriters(WorkerGroup):
    """Workers whose every token is the version of their weights. They note the decode steps of each round."""

    world_size = 3

    def __init__(self):
        self.version = 0
        self.round_lengths = []

    def send_weights(self, samplers):
        samplers.version = self.version

    def load_media(self, prompts, ranks):
        return {}

    def generate(self, requests, ranks, max_new_tokens, *, for_update, on_completion):
        counts = []
        for index, request in enumerate(requests):
            remaining = true_length(request.seed) - len(request.response_ids)
            count = min(remaining, request.max_new_tokens)
            counts.append(count)
            on_completion(index, Completion([self.version] * count, [0.0] * count, count < remaining, mask=[1] * count))
        self.round_lengths.append(max(counts))


def run_steps(steps, max_staleness, separate_samplers=False, stop=(), decode=None):
    """Return the responses of each step, and the workers that sampled them."""
    examples = [Example(Record("", str(index), "", "task"), Prompt(np.array([index]))) for index in range(40)]
    sampler = ShuffleBag([range(len(examples))], seed=0)
    loader = PromptLoader(examples, sampler, prompts_per_step=8, samples_per_prompt=8, max_new_tokens=LIMIT, seed=0)
    files = SimpleNamespace(context=1000, tokenizer=SimpleNamespace(decode=decode))
    rollout = AsyncRollout(loader, max_staleness, files, stop)
    actors = VersionWriters()
    samplers = VersionWriters() if separate_samplers else None
    batches = {}
    for step in range(1, steps + 1):
        due = [
            Group(loader.group_uid(step, draw), loader.requests(step, draw, example.prompt, example), rank=0)
            for draw, example in enumerate(loader.next_examples(step))
        ]
        batches[step] = rollout.generate(step, due, actors, samplers, looks_ahead=True, on_finished=lambda *_: None)
        rollout.end_step(step)
        actors.version += 1
    return batches, samplers or actors


@pytest.mark.parametrize("separate_samplers", [False, True])
@pytest.mark.parametrize("max_staleness", [1, 2, 5])
def test_no_token_is_older_than_the_bound(max_staleness, separate_samplers):
    batches, _ = run_steps(20, max_staleness, separate_samplers)
    ages = {step - 1 - version for step, batch in batches.items() for response in batch for version in response.ids}
    assert max(ages) == max_staleness
    assert min(ages) == 0


@pytest.mark.parametrize("separate_samplers", [False, True])
def test_every_step_trains_on_the_same_lengths_as_without_staleness(separate_samplers):
    def endings(batches):
        return [(len(response.ids), response.truncated) for batch in batches.values() for response in batch]

    on_policy, _ = run_steps(20, 0)
    stale, _ = run_steps(20, 3, separate_samplers)
    assert endings(stale) == endings(on_policy)
    assert set(endings(stale)) == {(9, False), (90, False), (LIMIT, True)}


def test_a_round_takes_its_share_of_the_longest_response():
    _, workers = run_steps(20, 2)
    assert max(workers.round_lengths[1:]) <= 40


def test_separate_samplers_leave_only_the_first_step_to_the_training_ranks():
    batches, _ = run_steps(6, 2, separate_samplers=True)
    assert all(max(response.ids) < step - 1 for step in range(2, 7) for response in batches[step])


def test_a_stop_string_that_spans_a_pause_ends_the_response():
    batches, _ = run_steps(8, 2, stop=["d e"], decode=lambda ids: " ".join("abcdefghij"[token] for token in ids))
    stopped = [response for batch in batches.values() for response in batch if {3, 4} <= set(response.ids)]
    assert stopped
    assert {tuple(response.ids[-2:]) for response in stopped} == {(3, 4)}
    assert not any(response.truncated for response in stopped)


@pytest.mark.parametrize("share_prefix", [True, False])
def test_a_continued_response_has_the_log_probs_of_its_whole_context(train, share_prefix):
    run = train(*STALE, "actor.lr=0", "trainer.steps=5", f"actor.share_prefix={share_prefix}")
    assert series(run, "rollout/stale_share") == [0, 1, 1, 1, 1]
    assert max(series(run, "rollout/logprob_gap")) < 1e-5


def test_old_tokens_keep_their_log_probs_and_get_importance_weights(train):
    run = train(*STALE)
    first_gap, *later_gaps = series(run, "rollout/logprob_gap")
    assert first_gap < 1e-5
    assert min(later_gaps) > 1e-3
    assert len(series(run, "rollout/importance_weight")) == 3


def test_the_records_come_in_the_same_order_as_on_policy(train):
    stale = train(*STALE, "trainer.steps=5")
    on_policy = train(*STALE, "trainer.steps=5", "rollout.max_staleness=0")
    assert [group["row"] for group in groups(stale)] == [group["row"] for group in groups(on_policy)]


@pytest.mark.parametrize("settings", [[], ["algorithm=dapo", "algorithm.allow_short_batch=true"]])
def test_a_run_that_is_resumed_with_paused_responses_is_the_unbroken_run(train, settings):
    stopped = train(*STALE, *settings, "trainer.steps=3", folder="resumed")
    waiting = stopped.checkpoints.state(3).phases[-1].sampled_ahead
    assert Counter(response["paused"] for group in waiting.values() for response in group)[True] > 0
    resumed = train(*STALE, *settings, "trainer.steps=6", folder="resumed")
    unbroken = train(*STALE, *settings, "trainer.steps=6")
    assert untimed(resumed) == untimed(unbroken)
    assert_same_weights(resumed, unbroken)


def test_a_step_on_the_users_records_drops_the_responses_that_were_sampled_ahead(base, tmp_path):
    with Trainer(load_config([*base, *STALE, "actor.lr=0", f"trainer.output_dir={tmp_path}"])) as trainer:
        trainer.step()
        own = trainer.update(trainer.advantages(trainer.score(trainer.rollout(tiny.rows(4)))))
        after = trainer.step()
    assert own["rollout/stale_share"] == 0
    assert after["rollout/stale_share"] == 0
    assert after["rollout/logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    "settings",
    ["rollout.max_staleness=1 actor.importance_cap=0", "rollout.max_staleness=0 workers=ray workers.sampler_ranks=1"],
)
def test_settings_that_contradict_the_staleness_are_refused(train, settings):
    with pytest.raises(InputError, match="rollout.max_staleness"):
        train(*settings.split())
