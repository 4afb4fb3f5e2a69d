import json
import subprocess
import sys

import psutil
import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError, RunError
from orarl.jobs.inference import jobs
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.runtime.executor import Executor
from orarl.runtime.process import poll
from orarl.types import Record
from orarl.workers.rollout.episodes import Episodes
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import assert_same_training, assert_same_weights, groups, series
from tests.helpers.tiny_agent import ENVS, in_environment
from tests.workers.test_episodes import call


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(autouse=True)
def _no_wait_between_resets(monkeypatch):
    monkeypatch.setattr("orarl.envs.pool.RESET_WAITS_S", (0, 0))


@pytest.fixture
def replay(agent):
    def run(choice, *scripts, rows=({},), prompt="Go.", settings=()):
        config = load_config([choice, *settings])
        files = ModelFiles(str(agent), config.model)
        builder = PromptBuilder(files, config.data, (), config.env)
        prompts = builder.build([Record("", prompt, None, "custom", {"seed": 1} | row) for row in rows], config.media)
        episodes = Episodes(config.tools, builder.dialogue, config.env, config.media)
        ids = [[[*files.tokenizer.encode(turn), tiny.EOT] for turn in script] for script in scripts]
        try:
            done = episodes.replay((prompts * len(ids))[: len(ids)], ids, 2000)
        finally:
            episodes.close()
        run.text = files.tokenizer.decode([*prompts[0].ids, *done[0].ids])
        return [completion.episode for completion in done]

    return run


def test_the_observation_joins_the_prompt_state_is_kept_and_instances_are_used_again(replay):
    script = [call("echo", times=2), call("echo", times=1) + call("get_reward"), "ok"]
    played = replay(f"env.factory={ENVS}:Counter", *[script] * 3, settings=["env.concurrency=2"])
    assert "<start>user\nGo. Reach 3.<eot>\n<start>assistant\n<tool_call>" in replay.text
    for episode in played:
        assert [made.result for made in episode.calls] == [
            "2",
            "3",
            "Unknown action get_reward",
        ] and episode.reward == 1
        assert vars(episode.environment.restore()) == {"target": 3, "count": 3}
    replay(f"env.factory={ENVS}:Counter", ["ok"], prompt="Go. Reach 3.")
    assert replay.text.count("Reach 3.") == 1


def test_an_episode_that_hangs_or_dies_costs_only_itself(replay):
    scripts = [[call("act", how=how), call("act", how="win"), "unheard"] for how in ("600", "exit", "raise", "0", "0")]
    rows = [{}] * 4 + [{"broken": True}]
    played = replay(f"env.factory={ENVS}:Unruly", *scripts, rows=rows, settings=["env.timeout_s=3"])
    assert [(episode.failure, episode.reward) for episode in played] == [
        ("a step took longer than env.timeout_s=3", None),
        ("its process ended in a step", None),
        (None, 1),
        (None, 1),
        ("reset raised KeyError: 'no level'", None),
    ]
    assert played[2].calls[0].failed and [turn.result for turn in played[3].turns] == ["call 1", "call 2"]
    with pytest.raises(RunError, match="could start no episode: reset raised KeyError"):
        replay(f"env.factory={ENVS}:Unruly", *scripts[:2], rows=rows[4:])


def test_a_reset_that_fails_is_tried_again(replay, tmp_path):
    (tmp_path / "faults").write_text("xx")
    (episode,) = replay(
        f"env.factory={ENVS}:Flaky", [call("act", how="win")], rows=[{"faults": str(tmp_path / "faults")}]
    )
    assert episode.reward == 1
    assert episode.turns[0].arguments == {"how": "win"}


def test_records_whose_environment_cannot_be_reset_leave_an_evaluation_without_a_score(agent, tmp_path):
    path = tiny.write_jsonl(tmp_path / "games.jsonl", [{"seed": n, "broken": n < 6} for n in range(8)])
    settings = f"model.path={agent}", f"env.factory={ENVS}:Unruly", f"data.val_files={path}"
    config = load_config(
        [*settings, "rollout.max_new_tokens=16", f"trainer.output_dir={tmp_path / 'out'}"], train=False
    )
    with pytest.raises(RunError, match="6 answers"):
        jobs.evaluate(config)


def still_running(pids):
    def running():
        found = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
        return [process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE]

    return poll(running, lambda processes: not processes, 10)


JOB = """
import sys
from orarl.envs.pool import EnvPool
from orarl.envs.settings import EnvConfig
from orarl.types import EnvReset

environments = EnvPool(EnvConfig(factory=sys.argv[1]))
print(environments.open_session().reset(EnvReset((), {}, 0, "", ""), 0).result().text, flush=True)
input()
environments.close()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_the_programs_of_an_environment_end_with_the_job(killed):
    command = [sys.executable, "-c", JOB, f"{ENVS}:Launcher"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        pids = list(map(int, job.stdout.readline().split()))
        assert len(pids) == 2
        if killed:
            job.kill()
        else:
            job.stdin.write("\n")
    assert not still_running(pids)


def test_the_programs_of_a_tool_or_reward_end_when_it_passes_its_time_limit(tmp_path):
    runner = Executor(processes=1, concurrency=1, timeout_s=1.0)
    try:
        call = runner.submit(subprocess.call, ["sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 60"])
        assert call.exception() is not None
        assert not still_running([int((tmp_path / "pid").read_text())])
    finally:
        runner.close()


def test_a_trl_class_trains_as_on_the_padded_path_and_resumes_to_the_same_weights(train, agent, tmp_path):
    settings = *in_environment(agent), f"reward.function={ENVS}:count_of", "algorithm=grpo"
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4
    openings = [{row["episode"]["opening"] for row in group["rows"]} for group in groups(run)]
    assert set(map(len, openings)) == {1} and len(set.union(*openings)) > 1
    for row in (row for group in groups(run) for row in group["rows"]):
        count = max(
            [
                0,
                *(
                    int(c["result"])
                    for turn in row["episode"]["turns"]
                    for c in (turn, *turn["more"])
                    if c["tool"] and not c["failed"]
                ),
            ]
        )
        assert row["reward"] == pytest.approx(row["episode"]["reward"] + count / 100)
    train(*settings, "trainer.steps=1", folder="parts")
    assert_same_weights(train(*settings, "env.concurrency=3", folder="parts"), run)
    again = (
        f"model.path={run.path / 'model'}",
        "data.val_files=generated:episodes:3",
        f"trainer.output_dir={tmp_path / 'e'}",
    )
    assert (
        jobs.evaluate(load_config([*again, "reward.processes=1"], train=False))["score"] == series(run, "val/score")[-1]
    )


def acted(how):
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "act", "arguments": json.dumps({"how": how})}}]}
    return [made, {"role": "tool", "content": "fine"}]


def test_demonstrations_become_oracles_and_one_that_no_longer_succeeds_is_reported(train, agent, tmp_path):
    asked, won = [{"role": "user", "content": "Go."}], [*acted("0"), *acted("win")]
    layouts = {
        "messages": [
            {"messages": [*asked, *won]},
            {"messages": [*asked, *won, {"role": "assistant", "content": "I won."}]},
        ],
        "completions": [{"prompt": asked, "completion": won}],
        "games": [{"demonstration": won}, {"demonstration": acted("0")}, {"demonstration": acted("exit")}],
    }
    files = [str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in layouts.items()]
    settings = (
        *in_environment(agent, f"env.factory={ENVS}:Unruly"),
        "tools.max_turn_tokens=99",
        "data.prompts_per_step=6",
    )
    run = train(
        *settings,
        f"data.train_files=[{','.join(files)}]",
        "trainer.steps=1",
        "data.val_files=null",
    )
    oracles = [row for group in groups(run) for row in group["rows"] if row["oracle"]]
    assert [(row["reward"], [turn["result"] for turn in row["episode"]["turns"]]) for row in oracles] == [
        (1, ["call 1", "call 2"])
    ] * 4
    stale = [json.loads(line) for line in (run.path / "rows_without_oracle.jsonl").open()]
    assert [row["reason"] for row in stale] == ["the demonstration no longer succeeds"] * 2
    assert "games.jsonl line 2" in stale[0]["row"]
    assert stale[1]["row"].endswith("its process ended in a step")


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (f"env.factory={ENVS}:Undocumented", "its method close is a tool"),
        (f"env.factory={ENVS}:Unrewarded", "gives no reward"),
        (f"env.factory={ENVS}:count_of", "called without arguments"),
        ("env.url=localhost:8000", "is no address"),
    ],
)
def test_a_wrong_environment_is_named_before_step_one(train, agent, choice, message):
    with pytest.raises(InputError, match=message):
        train(*in_environment(agent, choice))


@pytest.mark.slow
def test_an_openenv_server_with_tools(replay):
    with tiny_agent.openenv_server("tools", 4) as url:
        (episode,) = replay(
            f"env.url={url}", [call("echo", times=2), call("echo", times="x") + call("echo", times=1), "ok"]
        )
    assert [(made.failed, made.failed or made.result) for made in episode.calls] == [
        (False, "at 2"),
        (True, True),
        (False, "at 3"),
    ]
    assert '"name":"echo","description":"Count on."' in replay.text and "ready" not in replay.text
    with pytest.raises(InputError, match="does not answer as an OpenEnv server"):
        replay(f"env.url={url}", ["ok"])


@pytest.mark.slow
def test_an_openenv_server_of_one_place_sums_its_rewards(replay, caplog):
    script = [call("step", times=1), call("step", much=1), call("step", times=3), "unheard"]
    with tiny_agent.openenv_server("actions", 1) as url:
        idle, *played = replay(f"env.url={url}", ["No call."], *[script] * 6)
    assert "Go.\n\nCount to 4.<eot>" in replay.text and "is full" in caplog.text
    assert idle.finished is False
    assert played[0].finished
    assert len(set(played)) == 1 and played[0].reward == 1.5
    assert [made.result[:6] for made in played[0].calls] == ["3 left", "Error:", "0 left"]
