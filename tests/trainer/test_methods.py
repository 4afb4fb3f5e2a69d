"""Whole runs of a tiny model: every method, and every setting that must not change the mathematics."""

import json
import math

import pytest

from orarl.errors import RunError
from tests.helpers import tiny
from tests.helpers.methods import METHODS, REWARDS
from tests.helpers.runs import USER_CODE, assert_same_training, assert_same_weights, groups, series


@pytest.mark.parametrize("method", METHODS)
def test_the_fast_path_in_any_split_equals_the_padded_path(train, method):
    padded = train(*METHODS[method], "actor.share_prefix=false", "actor.micro_batch_tokens=100000")
    assert_same_training(train(*METHODS[method]), padded)
    split = "actor.micro_batch_tokens=1", "actor.keep_prefill_tokens=25", "actor.gradient_checkpointing=true"
    assert_same_training(train(*METHODS[method], *split), padded)
    assert max(series(padded, "rollout/logprob_gap"), default=0) < 1e-5
    assert (not series(padded, "rollout/logprob_gap")) == (method == "sft")
    assert (not series(padded, "reward/mean")) == (method in ("sft", "distill"))


def test_the_oracle_teaches_what_sampling_never_finds(train, tmp_path):
    rows = [{"prompt": f"say {word}", "answer": f"{word} one two three"} for word in ("red", "green", "cat", "dog")]
    path = tiny.write_jsonl(tmp_path / "hard.jsonl", rows)
    task = (
        f"data.train_files={path}",
        f"data.val_files={path}",
        "trainer.val_every=0",
        f"{REWARDS}:native",
        "trainer.steps=40",
        "actor.lr=5e-3",
    )
    assert series(train(*task), "val/score") == [0, 1]
    assert series(train(*task, "algorithm=grpo", "trainer.steps=10"), "val/score") == [0, 0]


def test_infinite_tau_is_bit_identical_to_no_maxent(train):
    off = train("maxent.enabled=false")
    assert_same_weights(train("maxent.tau=inf", "maxent.beta=1", "maxent.target_entropy=0.5", "maxent.tau_lr=1"), off)
    with pytest.raises(AssertionError):
        assert_same_weights(train(), off)


def test_each_orarl_stage_has_a_switch(train):
    switches = [
        f"algorithm.{name}=false"
        for name in ("oracle", "directional_gain", "detached_oracle", "selection", "correction")
    ]
    runs = [train("trainer.steps=1", *change) for change in ([], *([switch] for switch in switches))]
    assert len({series(run, "actor/grad_norm")[0] for run in runs}) == 6
    assert [series(run, "actor/rows")[0] for run in runs] == [16, 32, 16, 16, 36, 16]


@pytest.mark.parametrize(("n", "rows"), [(4, 8), (7, 12), (16, 32)])
def test_unset_quotas_follow_from_the_budget(train, n, rows):
    assert series(train(f"rollout.n={n}", "trainer.steps=1"), "actor/rows") == [rows]


def test_reward_means_leave_the_oracle_out_and_samples_say_what_was_kept(train):
    run = train("trainer.steps=1", "trainer.sidecar=true")
    rows = [row for group in groups(run) for row in group["rows"]]
    assert series(run, "reward/mean") == pytest.approx([sum(r["reward"] for r in rows if not r["oracle"]) / 32])
    assert series(run, "reward/oracle_mean") == [1]
    assert [row["dropped_by"] for row in rows if not row["kept"]] == ["selection"] * 20
    table = json.loads((run.path / "rich_completions" / "train_step_000001.json").read_text())
    sidecar = [dict(zip(table["columns"], values, strict=True)) for values in table["data"]]
    assert [entry["update_weight_raw"] for entry in sidecar] == [row.get("maxent_factor") for row in rows]
    assert sorted(entry["reward_rank_desc"] for entry in sidecar[:9]) == list(range(1, 10))
    assert sum(entry["update_mass_proxy"] or 0 for entry in sidecar) == pytest.approx(4)


def test_a_row_drawn_twice_makes_two_groups(train):
    run = train("data.prompts_per_step=16", "trainer.steps=1")
    assert series(run, "orarl/selection/groups") == [16]
    assert len({group["row"] for group in groups(run)}) == 12


@pytest.mark.parametrize("policy", ["skip", "zero"])
def test_unscored_samples_are_counted_and_stay_out_of_the_baseline(train, policy):
    run = train(f"{REWARDS}:flaky", f"reward.on_failure={policy}", "trainer.steps=1", "data.val_files=null")
    rows = [row for group in groups(run) for row in group["rows"] if not row["oracle"]]
    failed = [row for row in rows if row["response"].partition(" ")[0] in ("red", "green", "blue")]
    assert failed
    assert series(run, "reward/failures") == [len(failed)]
    assert all(row["dropped_by"] == "reward" if policy == "skip" else row["reward"] == 0 for row in failed)
    rewards = [row["reward"] for row in rows if "reward" in row]
    assert series(run, "reward/mean") == pytest.approx([sum(rewards) / len(rewards)])
    assert (series(run, "orarl/groups_bypassing_selection")[0] > 0) == (policy == "skip")
    assert math.isfinite(series(run, "actor/grad_norm")[0])


@pytest.mark.parametrize(
    "overrides", [[f"{REWARDS}:broken", "reward.on_failure=skip"], [f"{REWARDS}:flaky", "reward.on_failure=stop"]]
)
def test_the_run_stops_if_all_fail_or_if_told_to(train, overrides):
    with pytest.raises(RunError, match="of 36 responses could not be scored. On .*train.jsonl line"):
        train(*overrides, "data.val_files=null")


def test_a_filtered_out_batch_skips_the_update_and_the_controllers(train, caplog):
    run = train(f"{REWARDS}:constant", "algorithm.variance_filter=true", "maxent.target_entropy=0.5")
    assert series(run, "actor/updates") == [0] * 3
    assert series(run, "filter/groups_dropped") == [4] * 3
    assert not series(run, "maxent/target_entropy")
    assert "no update" in caplog.text


def test_dynamic_sampling_refills_and_says_when_it_cannot(train):
    refill = "algorithm=grpo", "algorithm.dynamic_sampling=true"
    run = train(*refill, f"{REWARDS}:rare", "trainer.steps=1")
    assert series(run, "refill/draws")[0] > 1
    assert series(run, "actor/rows") == [32]
    kept = [group["rows"] for group in groups(run) if group["rows"][0]["kept"]]
    assert len(kept) == 4
    assert all({row["reward"] for row in rows} == {0, 1} for rows in kept)
    with pytest.raises(RunError, match="after 3 draws of 4 prompts, only 0 of 4.*algorithm.max_refills"):
        train(*refill, f"{REWARDS}:constant", "algorithm.max_refills=2")
    short = train(*refill, f"{REWARDS}:constant", "algorithm.max_refills=1", "algorithm.allow_short_batch=true")
    assert series(short, "refill/groups_missing") == [4] * 3


def test_a_users_stage_can_supply_turns_to_group_by(train):
    run = train(
        "algorithm=opmd", "algorithm.group_by=step", f"algorithm.collect=[rollout,'{USER_CODE}:as_turns',reward]"
    )
    for group in groups(run):
        rows = [row for row in group["rows"] if "advantage" in row]
        assert len(rows) == 8
        assert sum(row["advantage"] for row in rows[::2]) == pytest.approx(0, abs=1e-6)


def test_controllers_move_entropy_and_kl_toward_their_targets(train):
    common = "algorithm=listwise", "trainer.steps=24", "data.val_files=null"
    run = train(*common, "maxent.target_entropy=0.9", "maxent.tau_lr=2", "maxent.tau_min=0.01")
    entropy = series(run, "maxent/weight_entropy_norm")
    assert abs(sum(entropy[-8:]) / 8 - 0.9) < abs(entropy[0] - 0.9) / 2

    beta = *common, "maxent.beta=0.05", "maxent.kl_target=0.02", "actor.lr=3e-3"
    steered = train(*beta, "maxent.kl_horizon=1", "maxent.kl_ctl_step_size=0.5", "maxent.length_normalize_ref=false")
    fixed = train(*beta, "maxent.length_normalize_ref=false")
    assert series(steered, "maxent/beta")[-1] > 0.05 == series(fixed, "maxent/beta")[-1]
    assert min(series(fixed, "actor/kl")[-6:]) > 0.02

    kl = "algorithm=grpo", "trainer.steps=24", "data.val_files=null", "reference.kl_loss_coef=0.01", "actor.lr=3e-3"
    steered = train(*kl, "reference.kl_target=0.02", "reference.kl_horizon=1", "reference.kl_ctl_step_size=0.5")
    assert sum(series(steered, "actor/kl")[-6:]) < sum(series(train(*kl), "actor/kl")[-6:]) / 2
