import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from orarl.errors import InputError
from orarl.types import Record
from orarl.workers.rewards.functions import Answer, Failure
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rewards.settings import RewardConfig
from tests.conftest import ROOT

FIELDS = {"level": 3, "data_source": "quiz", "extra_info": {"index": 7}}
RECORD = Record("quiz.jsonl line 1", "Say yes.", "yes", "extractive_qa", FIELDS)


def score(names, texts, record=RECORD, **settings):
    references = [name if ":" in name or name == "task" else f"{ROOT}/tests/user_rewards.py:{name}" for name in names]
    with closing(Rewards(RewardConfig(function=references, **{"processes": 0} | settings))) as pool:
        pool.check([record])
        return pool.score([Answer(text, [1], record) for text in texts])


def kinds(outcomes):
    return [outcome.kind if isinstance(outcome, Failure) else outcome["overall"] for outcome in outcomes]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("native", {"overall": 1}),
        ("other_names", {"overall": 1}),
        ("compute_score", {"overall": 1, "score": 1, "index": 7}),
        ("trl_style", {"overall": 3}),
        ("easyr1_style", {"overall": 1, "format": 0.1}),
        ("typed_list", {"overall": 1}),
        ("tests.user_rewards:native", {"overall": 1}),
    ],
)
def test_every_convention_works_unchanged(name, expected):
    right, wrong = score([name], ["yes", "no"])
    assert (right, wrong["overall"]) == (expected, 0)


def test_trl_rewards_get_messages_for_chat_prompts():
    record = Record("row", [{"role": "user", "content": "Say yes."}], "yes", "custom", FIELDS)
    assert kinds(score(["trl_style"], ["yes", "no"], record)) == [3, 0]


def test_a_weighted_sum_with_arguments_in_processes():
    (outcome,) = score(["task", "native", "trl_style"], ["yes"], weights=[1, 2, 0.5], kwargs={"bonus": 1}, processes=1)
    assert outcome == {"overall": 6.5, "task/overall": 1, "native/overall": 2, "trl_style/overall": 3}


def test_arguments_that_cannot_be_filled_or_used_fail_early():
    with pytest.raises(InputError, match="takes 'level', which row 2 does not have"):
        score(["trl_style"], [], Record("row 2", "?", "yes", "custom"))
    with pytest.raises(InputError, match="reward.kwargs.bonsu"):
        score(["native"], [], kwargs={"bonsu": 1})


def test_failures_are_named_and_numpy_extras_are_plain():
    outcomes = score(["unruly"], ["raise", "none", "nan", "text", "fine", "dict"])
    assert kinds(outcomes) == ["error", "invalid", "invalid", "invalid", 1, 0.5]
    assert outcomes[0].detail == "reward unruly raised KeyError: 'oops'"
    assert set(json.loads(json.dumps(outcomes[-1]))) == {"overall", "pid"}


@pytest.mark.slow
def test_a_stuck_or_dying_grader_is_replaced_and_queue_time_does_not_count():
    outcomes = score(["unruly"], ["loop", "exit", *["slow"] * 7, "dict"], processes=1, timeout_s=2)
    assert kinds(outcomes) == ["timeout", "error", *[1] * 7, 0.5]
    assert not psutil.pid_exists(int(outcomes[-1]["pid"]))
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_maths_is_graded_when_the_caller_is_not_the_main_thread():
    record, results = Record("row", "Half?", "0.5", "math"), []
    thread = threading.Thread(
        target=lambda: results.extend(score(["task"], [r"\boxed{1/2}", "3"], record, processes=1))
    )
    thread.start()
    thread.join()
    assert kinds(results) == [1, 0]


def test_async_rewards_run_together_up_to_the_limit_and_time_out():
    *finished, stuck = kinds(score(["concurrent"], ["x"] * 9 + ["loop"], concurrency=4, timeout_s=1))
    assert (max(finished), stuck) == (4, "timeout")


@pytest.mark.slow
def test_the_judge_example_against_a_local_server():
    everyone = threading.Barrier(4, timeout=20)  # only concurrent calls get past it

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
            )
            everyone.wait()
            self.send_response(500 if case["response"] == "crash" else 200)
            self.end_headers()
            verdict = {case["reference"]: "Yes.", "no": "NO"}.get(case["response"], "perhaps")
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge"}
        outcomes = score([f"{ROOT}/examples/llm_judge.py:judge"], ["yes", "no", "crash", "?"], kwargs=arguments)
        server.shutdown()
    assert kinds(outcomes) == [1, 0, "error", "error"]


def test_verls_batched_function_gets_one_call_with_four_lists():
    assert [(found["overall"], found["rows"]) for found in score(["verl_batch"], ["yes", "no"])] == [(1, 2), (0, 2)]
