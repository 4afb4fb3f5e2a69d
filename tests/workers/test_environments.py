"""Episodes in an environment: a class in separate processes, or an OpenEnv server."""

import json
import subprocess
import sys
from contextlib import closing
from typing import NamedTuple

import psutil
import pytest

from orarl.errors import InputError, RunError
from orarl.jobs.evaluate import evaluate
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.runtime.executor import CallTimeout, Executor
from orarl.runtime.polling import poll
from orarl.trainer.run.settings import load_config
from orarl.types import Record
from orarl.workers.rollout.episodes import Episodes
from tests.helpers import tiny, tiny_agent
from tests.helpers.episodes import call, play_scripts, serve_game
from tests.helpers.runs import assert_same_training, assert_same_weights, groups, series
from tests.helpers.tiny_agent import ENVS, in_environment

COUNTER = f"env.factory={ENVS}:Counter"
UNRULY = f"env.factory={ENVS}:Unruly"
STEP = call("step", times=1)
# In a game of two steps, these make no call, stop halfway, and finish.
IDLE_HALFWAY_FINISHED = [["No call."], [STEP, "Enough."], [STEP, STEP]]


class Played(NamedTuple):
    episodes: list
    text: str  # of the first episode, with its prompt


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(autouse=True)
def _no_wait_between_resets(monkeypatch):
    monkeypatch.setattr("orarl.envs.pool.RESET_WAITS_S", (0, 0))


@pytest.fixture
def replay(agent):
    """Play scripted turns in the environment that `settings` name. `rows` are the fields of each script's record."""

    def play(settings, scripts, rows=None, prompt="Go."):
        config = load_config(settings)
        files = ModelFiles(str(agent), config.model)
        builder = PromptBuilder(files, config.data, (), config.env)
        records = [Record("", prompt, None, "custom", {"seed": 1} | row) for row in rows or [{}] * len(scripts)]
        prompts = builder.build(records, config.media)
        episodes = Episodes(config.tools, builder.dialogue, config.env, config.media)
        completions = play_scripts(episodes, files.tokenizer, prompts, scripts)
        text = files.tokenizer.decode([*prompts[0].ids, *completions[0].ids])
        return Played([completion.episode for completion in completions], text)

    return play


def evaluate_model(model, folder, *settings):
    common = f"model.path={model}", "data.val_files=generated:episodes:3", f"trainer.output_dir={folder}"
    return evaluate(load_config([*common, *settings], train=False))


def training_rows(run):
    return [row for group in groups(run) for row in group["rows"]]


def test_the_observation_joins_the_prompt_state_is_kept_and_instances_are_used_again(replay):
    script = [call("echo", times=2), call("echo", times=1) + call("get_reward"), "ok"]
    played = replay([COUNTER, "env.concurrency=2"], [script] * 3)
    assert "<start>user\nGo. Reach 3.<eot>\n<start>assistant\n<tool_call>" in played.text
    for episode in played.episodes:
        assert [recorded.result for recorded in episode.calls] == ["2", "3", "Unknown action get_reward"]
        assert episode.reward == 1
        assert vars(episode.environment.restore()) == {"target": 3, "count": 3}


def test_an_observation_that_the_prompt_ends_with_is_not_repeated(replay):
    played = replay([COUNTER], [["ok"]], prompt="Go. Reach 3.")
    assert played.text.count("Reach 3.") == 1


def test_an_episode_that_hangs_or_dies_costs_only_itself(replay):
    scripts = [[call("act", how=how), call("act", how="win"), "unread"] for how in ("600", "exit", "raise", "0", "0")]
    rows = [{}, {}, {}, {}, {"broken": True}]

    hung, died, raised, won, unstarted = replay([UNRULY, "env.timeout_s=3"], scripts, rows).episodes

    assert [episode.reward for episode in (hung, died, raised, won, unstarted)] == [None, None, 1, 1, None]
    assert "env.timeout_s=3" in hung.failure
    assert "process ended" in died.failure
    assert raised.failure is None
    assert raised.calls[0].failed
    assert won.failure is None
    assert [turn.result for turn in won.turns] == ["call 1", "call 2"]
    assert "KeyError: 'no level'" in unstarted.failure


def test_a_batch_in_which_no_episode_can_start_ends_the_job(replay):
    with pytest.raises(RunError, match="env.factory=.*Unruly.*KeyError"):
        replay([UNRULY], [["unread"]] * 2, [{"broken": True}] * 2)


def test_a_reset_that_fails_is_tried_again(replay, tmp_path):
    faults = tmp_path / "faults"
    faults.write_text("xx")
    (episode,) = replay([f"env.factory={ENVS}:Flaky"], [[call("act", how="win")]], [{"faults": str(faults)}]).episodes
    assert episode.reward == 1
    assert episode.turns[0].arguments == {"how": "win"}


def test_records_whose_environment_cannot_be_reset_leave_an_evaluation_without_a_score(agent, tmp_path):
    path = tiny.write_jsonl(tmp_path / "games.jsonl", [{"seed": n, "broken": n < 6} for n in range(8)])
    with pytest.raises(RunError, match=" 6 "):
        evaluate_model(agent, tmp_path / "out", UNRULY, f"data.val_files={path}", "rollout.max_new_tokens=16")


def still_running(pids):
    """Return those of the processes that have not ended within 10 seconds."""

    def running():
        found = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
        return [process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE]

    return poll(running, lambda processes: not processes, 10)


JOB = """
import sys
from orarl.envs.pool import EnvPool
from orarl.envs.settings import EnvConfig
from orarl.types import EnvReset

pool = EnvPool(EnvConfig(factory=sys.argv[1]))
observation = pool.open_session().reset(EnvReset((), {}, 0, "", ""), 0).result()
print(observation.text, flush=True)
input()
pool.close()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_the_programs_of_an_environment_end_with_the_job(killed):
    command = [sys.executable, "-c", JOB, f"{ENVS}:Launcher"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        pids = [int(pid) for pid in job.stdout.readline().split()]
        assert len(pids) == 2
        if killed:
            job.kill()
        else:
            job.stdin.write("\n")
    assert not still_running(pids)


def test_the_programs_of_a_tool_or_reward_end_when_it_passes_its_time_limit(tmp_path):
    pid_file = tmp_path / "pid"
    with closing(Executor(processes=1, concurrency=1, timeout_s=1.0)) as executor:
        future = executor.submit(subprocess.call, ["sh", "-c", f"echo $$ > {pid_file}; exec sleep 60"])
        assert isinstance(future.exception(), CallTimeout)
        assert not still_running([int(pid_file.read_text())])


def final_count(episode):
    """Return what `Counter` had counted to by the end of an episode in `samples/`."""
    calls = [recorded for turn in episode["turns"] for recorded in (turn, *turn["more"])]
    counts = [int(recorded["result"]) for recorded in calls if recorded["tool"] and not recorded["failed"]]
    return max(counts, default=0)


def test_a_trl_class_trains_as_on_the_padded_path_and_resumes_to_the_same_weights(train, agent, tmp_path):
    settings = *in_environment(agent), f"reward.function={ENVS}:count_of", "algorithm=grpo"
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4

    openings_by_group = [{row["episode"]["opening"] for row in group["rows"]} for group in groups(run)]
    assert {len(openings) for openings in openings_by_group} == {1}
    assert len(set.union(*openings_by_group)) > 1
    for row in training_rows(run):
        assert row["reward"] == pytest.approx(row["episode"]["reward"] + final_count(row["episode"]) / 100)

    train(*settings, "trainer.steps=1", folder="parts")
    assert_same_weights(train(*settings, "env.concurrency=3", folder="parts"), run)
    evaluation = evaluate_model(run.path / "model", tmp_path / "evaluation", "reward.processes=1")
    assert evaluation["score"] == series(run, "val/score")[-1]


def recorded_call(how):
    tool_call = {"function": {"name": "act", "arguments": json.dumps({"how": how})}}
    return [{"role": "assistant", "tool_calls": [tool_call]}, {"role": "tool", "content": "fine"}]


def test_demonstrations_become_oracles_and_one_that_no_longer_succeeds_is_reported(train, agent, tmp_path):
    prompt = [{"role": "user", "content": "Go."}]
    won = recorded_call("0") + recorded_call("win")
    closing_turn = [{"role": "assistant", "content": "I won."}]
    layouts = {
        "messages": [{"messages": prompt + won}, {"messages": prompt + won + closing_turn}],
        "completions": [{"prompt": prompt, "completion": won}],
        "games": [{"demonstration": turns} for turns in (won, recorded_call("0"), recorded_call("exit"))],
    }
    paths = [str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in layouts.items()]

    run = train(
        *in_environment(agent, UNRULY),
        f"data.train_files=[{','.join(paths)}]",
        "data.val_files=null",
        "data.prompts_per_step=6",
        "tools.max_turn_tokens=99",
        "trainer.steps=1",
    )

    oracles = [row for row in training_rows(run) if row["oracle"]]
    assert [oracle["reward"] for oracle in oracles] == [1] * 4
    for oracle in oracles:
        assert [turn["result"] for turn in oracle["episode"]["turns"]] == ["call 1", "call 2"]
    lost, crashed = map(json.loads, (run.path / "rows_without_oracle.jsonl").read_text().splitlines())
    assert lost["reason"] == "the demonstration no longer succeeds"
    assert crashed["reason"] == lost["reason"]
    assert "games.jsonl line 2" in lost["row"]
    assert "process ended" in crashed["row"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (f"env.factory={ENVS}:Undocumented", "env.factory=.*Undocumented.* close "),
        (f"env.factory={ENVS}:Unrewarded", "env.factory=.*Unrewarded.*get_reward"),
        (f"env.factory={ENVS}:count_of", "env.factory=.*count_of.*TypeError"),
        ("env.url=localhost:8000", "env.url=localhost:8000.*http://"),
    ],
)
def test_a_wrong_environment_is_named_before_step_one(train, agent, setting, named):
    with pytest.raises(InputError, match=named):
        train(*in_environment(agent, setting))


@pytest.mark.parametrize(
    ("step_rewards", "unfinished_reward", "expected"),
    [
        ([-1, -1], "-3", [-3, -3, -2]),
        ([-1, -1], "sum", [0, -1, -2]),
        ([0.25, 1], "null", [0, 0.25, 1.25]),
        ([0.25, 1], "0", [0, 0, 1.25]),
        ([None, None], "null", [0, 0, 0]),
    ],
)
def test_an_unfinished_episode_earns_the_set_reward_or_else_its_sum(replay, step_rewards, unfinished_reward, expected):
    with serve_game(step_rewards) as url:
        played = replay([f"env.url={url}", f"env.unfinished_reward={unfinished_reward}"], IDLE_HALFWAY_FINISHED)
    assert [episode.reward for episode in played.episodes] == expected
    assert [episode.finished for episode in played.episodes] == [False, False, True]


@pytest.mark.parametrize(
    ("step_rewards", "script"),
    [([-1, -1], [STEP, STEP]), ([-1, -1], [STEP, "Enough."]), ([2, -1], [STEP, STEP])],
)
def test_a_negative_step_is_refused_unless_stopping_has_a_set_reward(replay, step_rewards, script):
    with serve_game(step_rewards) as url, pytest.raises(InputError, match=" -1,.*env.unfinished_reward"):
        replay([f"env.url={url}"], [script])


def test_a_set_reward_for_stopping_that_beats_a_finished_episode_is_refused(replay):
    with serve_game([-1, -1]) as url, pytest.raises(InputError, match=" -2,.*env.unfinished_reward=-1.5"):
        replay([f"env.url={url}", "env.unfinished_reward=-1.5"], [[STEP, STEP]])


@pytest.mark.parametrize(
    ("environment", "value"), [("env.url=http://localhost:8000", "worst"), (COUNTER, "-3")], ids=["word", "class"]
)
def test_a_reward_for_stopping_that_cannot_apply_is_refused(environment, value):
    with pytest.raises(InputError, match=f"env.unfinished_reward={value}"):
        load_config([environment, f"env.unfinished_reward={value}"])


def test_where_steps_cost_stopping_loses_in_training_in_validation_and_for_the_export(train, tmp_path):
    calls = [text.replace("echo", "step") for text in tiny_agent.CALLS]
    player = tiny_agent.save_model(tmp_path / "player", calls=calls)
    with serve_game([-1] * 4) as url:
        run = train(*in_environment(player, f"env.url={url}"), "env.unfinished_reward=-5", "trainer.steps=1")
        evaluation = evaluate_model(run.path / "model", tmp_path / "evaluation")

    assert {(row["episode"]["finished"], row["reward"]) for row in training_rows(run)} == {(True, -4), (False, -5)}
    for score, share in [("reward/mean", "reward/finished_share"), ("val/score", "val/finished_share")]:
        assert series(run, score) == pytest.approx([-5 + finished for finished in series(run, share)])
    assert evaluation["settings"]["env.unfinished_reward"] == -5
    assert evaluation["score"] == series(run, "val/score")[-1]


def test_an_evaluation_in_which_no_episode_took_a_step_has_no_score_unless_stopping_has_a_set_reward(
    agent, tmp_path, caplog
):
    with serve_game([-1, -1]) as url:  # The agent only calls `echo`, which this game does not have.
        settings = f"env.url={url}", "rollout.max_new_tokens=40"
        with pytest.raises(RunError):
            evaluate_model(agent, tmp_path / "unset", *settings)
        evaluation = evaluate_model(agent, tmp_path / "set", *settings, "env.unfinished_reward=-3")
    assert "env.unfinished_reward" in caplog.text
    assert evaluation["score"] == -3


def test_a_game_without_negative_rewards_needs_no_setting_even_if_no_episode_finishes(tmp_path):
    player = tiny_agent.save_model(tmp_path / "player", calls=[STEP])
    with serve_game([0.25] * 999) as url:
        # Greedily this model repeats one token up to the limit. Its samples take steps.
        settings = f"env.url={url}", "rollout.max_new_tokens=40", "validation.greedy_only=false"
        evaluation = evaluate_model(player, tmp_path / "evaluation", *settings)
    assert evaluation["score"] == 0


@pytest.mark.slow
def test_an_openenv_server_with_tools(replay):
    script = [call("echo", times=2), call("echo", times="x") + call("echo", times=1), "ok"]
    with tiny_agent.openenv_server("tools", 4) as url:
        played = replay([f"env.url={url}"], [script])
    calls = played.episodes[0].calls
    assert [recorded.failed for recorded in calls] == [False, True, False]
    assert [recorded.result for recorded in calls if not recorded.failed] == ["at 2", "at 3"]
    assert '"name":"echo","description":"Count on."' in played.text
    assert "ready" not in played.text  # It is only in the observation's metadata.

    with pytest.raises(InputError, match=f"env.url={url}"):  # The server has ended.
        replay([f"env.url={url}"], [["ok"]])


@pytest.mark.slow
def test_an_openenv_server_for_one_connection_sums_its_rewards(replay, caplog):
    script = [call("step", times=1), call("step", much=1), call("step", times=3), "unread"]
    with tiny_agent.openenv_server("actions", 1) as url:
        played = replay([f"env.url={url}"], [["No call."]] + [script] * 6)
    idle, *winners = played.episodes
    assert "Go.\n\nCount to 4.<eot>" in played.text
    assert "max_concurrent_envs" in caplog.text
    assert idle.finished is False
    (winner,) = set(winners)
    assert winner.finished
    assert winner.reward == 1.5
    assert [recorded.result[:6] for recorded in winner.calls] == ["3 left", "Error:", "0 left"]
