"""A user's own parts, each one file outside the package."""

import pytest

from orarl.config.schema import KEYS, Config
from orarl.config.unread import parts_in_use
from orarl.errors import InputError
from orarl.jobs.evaluate import evaluate
from orarl.trainer.run.settings import load_config
from orarl.workers.model.policy import Policy
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import ROOT, assert_same_training, assert_same_weights, groups, rewards, series

OWN = ROOT / "tests" / "own_parts"


def test_a_copy_of_ppo_does_the_same_work_as_ours(train, monkeypatch):
    passes, score = [], Policy.score

    def counted(self, work, *arguments):
        passes[-1].append([len(response) for replies in work for response in replies.responses])
        return score(self, work, *arguments)

    monkeypatch.setattr(Policy, "score", counted)
    runs = []
    for loss in ("ppo", f"{OWN}/ppo.py:ppo"):
        passes.append([])
        runs.append(train("algorithm=grpo", rewards("rare"), "actor.micro_batch_tokens=20", f"algorithm.loss={loss}"))
    assert passes[0] == passes[1]
    assert max(map(len, passes[0])) < 8
    assert sum(map(len, passes[0])) < 96
    assert_same_weights(*runs)


def test_a_loss_that_makes_its_own_advantages_keeps_the_importance_weights(train):
    common = "algorithm=grpo", "algorithm.scale_rewards=false", rewards("spread"), "trainer.steps=1"
    own = f"algorithm.loss={OWN}/ppo.py:own_advantages", f"algorithm.stages=['{OWN}/ppo.py:row_rewards']"
    (free,), (capped,) = (
        series(train(*common, *own, f"actor.importance_cap={cap}"), "actor/grad_norm") for cap in (0, 0.5)
    )
    assert capped == pytest.approx(free / 2, rel=1e-4)
    assert series(train(*common, "actor.importance_cap=0.5"), "actor/grad_norm") == pytest.approx([capped], rel=1e-4)


def test_a_term_gets_the_column_that_it_declares(train):
    run = train(f"algorithm.terms=['{OWN}/kl_term.py:kl']", "+algorithm.term_args.kl.coef=0.1")
    assert_same_training(run, train("reference.kl_loss_coef=0.1"))
    assert series(run, "own/kl")[-1] > 0


def test_an_advantage(train):
    own = train("algorithm=grpo", f"algorithm.estimator={OWN}/advantage.py:centred")
    assert_same_training(own, train("algorithm=grpo", "algorithm.scale_rewards=false"))


def test_a_task_writes_prompts_oracles_and_scores_and_stays_with_its_export(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "red", "answer": "one two cat"}] * 4)
    files = f"data.train_files={path}", f"data.val_files={path}", "rollout.max_new_tokens=null", "trainer.val_every=0"
    run = train(*files, f"data.task={OWN}/task.py:Backwards", "reward.processes=1", "trainer.steps=12")
    assert groups(run)[0]["task"] == "backwards"
    assert groups(run)[0]["rows"][-1]["response"] == "cat two one"
    assert series(run, "rollout/prompt_length_mean")[0] == 8
    assert series(run, "rollout/length_max")[0] == 7
    assert series(run, "val/greedy_pass@1/BACKWARDS") == [0, 1]
    again = [f"model.path={run.path / 'model'}", files[1], f"trainer.output_dir={tmp_path / 'eval'}"]
    assert evaluate(load_config(again, train=False))["tasks"]["backwards"]["score"] == 1
    with pytest.raises(InputError, match="not a class made from Task"):
        train(*files, f"data.task={OWN}/advantage.py:centred")


def test_a_family_lets_an_unknown_model_share_its_prompts(train, tmp_path, caplog):
    model = f"model.path={tiny.save_model(tmp_path / 'olmo', 'olmo')}"
    shared = train(model, f"model.family={OWN}/family.py:Olmo")
    assert "cannot share a prompt" not in caplog.text
    assert_same_training(shared, train(model))
    assert "cannot share a prompt" in caplog.text


def test_a_family_has_its_own_form_of_a_call(train, tmp_path):
    settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "agent"))
    run = train(*settings, f"model.family={OWN}/family.py:Brackets", "tools.max_turn_tokens=40", "trainer.steps=1")
    first = groups(run)[0]["rows"][-1]["episode"]["turns"][0]
    assert first["text"].endswith("[echo 3]")
    assert first["result"] == "ho ho ho"


def test_a_column_of_three_values_per_token_reaches_the_loss_whole(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "say", "answer": "red " * 80, "task": "extractive_qa"}])
    stages = f"algorithm.collect=[rollout,'{OWN}/columns.py:ThreePerToken',oracle,reward]"  # the oracle is wider
    own = f"algorithm.terms=['{OWN}/columns.py:checked']", f"data.train_files={path}", "rollout.max_new_tokens=90"
    run = train(stages, *own, "actor.micro_batch_tokens=30", "trainer.steps=1")
    assert (series(run, "own/wrong"), series(run, "own/rows")) == ([0], [12])


def test_a_group_whose_rows_have_different_prompts_trains_on_those(train):
    swapped = f"algorithm.stages=[advantage,selection,correction,maxent,'{OWN}/columns.py:swap_prompts']"
    run = train(swapped)
    assert_same_training(run, train(swapped, "actor.share_prefix=false", "model.backend=reference"))
    assert series(run, "rollout/logprob_gap")[0] > 0.01  # those rows were sampled after another prompt


def test_a_stage_asks_for_a_frozen_model_by_name(train):
    first, *later = series(train(f"algorithm.stages=['{OWN}/columns.py:Distance',advantage,maxent]"), "own/distance")
    assert first < 1e-5
    assert min(later) > 0.01


def test_a_tracker(train):
    run = train(f"trainer.trackers=['{OWN}/tracker.py:Lines']")
    assert (run.path / "orarl.txt").read_text().split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_backend_trains_as_the_padded_reference_does(train, backend):
    assert_same_training(
        train(f"model.backend={backend}"), train("model.backend=reference", "actor.share_prefix=false")
    )


def test_a_key_that_no_chosen_part_reads_is_named(caplog):
    assert {key.option.needs for key in KEYS.values()} - {None} == set(parts_in_use(Config()))
    load_config(["algorithm=grpo", "algorithm.selection_prune_ratio=0.7", "maxent.tau=2", "algorithm.clip_high=0.3"])
    assert [message.partition("=")[0] for message in caplog.messages] == [
        "algorithm.selection_prune_ratio",
        "maxent.tau",
    ]
    caplog.clear()
    load_config(["algorithm=orarl", "algorithm.selection_prune_ratio=0.7", "maxent.tau=2"])
    assert not caplog.messages
