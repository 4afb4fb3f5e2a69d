import itertools
import json

import pytest

from orarl.config.loading import load_config
from orarl.data.settings import MediaConfig
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.models.tool_calls import CallFormat, write_call
from orarl.prompts.builder import PromptBuilder
from orarl.tools.functions import Tool
from orarl.tools.settings import ToolsConfig
from orarl.trainer.build import read_split
from orarl.types import Call, Prompt, Record
from orarl.workers.model.policy import Replies
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import Request
from tests.helpers import tiny, tiny_agent
from tests.helpers.policies import SHARED, row_by_row
from tests.helpers.runs import ROOT, assert_same_training, groups, make_worker, series
from tests.helpers.tiny_agent import TOOLS

OFFERED = tuple(f"{TOOLS}:{name}" for name in ("echo", "wait", "unruly"))


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def replay(agent):
    """Play scripted turns against the real tools."""
    files = ModelFiles(str(agent), ModelConfig())

    def run(*scripts, budget=2000, **settings):
        episodes = Episodes(
            ToolsConfig(list(OFFERED), **settings), Dialogue(files, files.turns), EnvConfig(), MediaConfig()
        )
        ids = [[[*(files.tokenizer.encode(t) if isinstance(t, str) else t), tiny.EOT] for t in s] for s in scripts]
        try:
            return episodes.replay([Prompt(None, tools=OFFERED)] * len(scripts), ids, budget)
        finally:
            episodes.close()

    run.tokenizer = files.tokenizer
    return run


def call(name, **arguments):
    return write_call(Call(name, arguments))


def test_sampled_ids_stay_the_template_separates_turns_and_tool_text_is_masked(replay):
    tokenizer = replay.tokenizer
    split = tokenizer.convert_tokens_to_ids(["h", "o", tiny_agent.CALLS[1]])
    assert tokenizer.encode(tokenizer.decode(split)) != split
    (done,) = replay([split, "ok"])
    assert done.ids[:3] == split
    assert tokenizer.decode(list(itertools.compress(done.ids, done.mask))) == f"ho{tiny_agent.CALLS[1]}<eot>ok<eot>"
    chat = [("user", "?"), ("assistant", tokenizer.decode(split)), ("tool", "<tool_response>ho ho ho</tool_response>")]
    chat = [{"role": role, "content": text} for role, text in [*chat, ("assistant", "ok")]]
    opening = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    assert opening + tokenizer.decode(done.ids) + "\n" == tokenizer.apply_chat_template(chat, tokenize=False)


def test_every_failure_is_an_observation_and_play_goes_on(replay):
    expected = {
        "<tool_call>{oops}</tool_call>": "Error: the call is not valid JSON",
        "<tool_call>__import__('os').getpid()</tool_call>": "Error: the call is not valid JSON",
        "<tool_call>[1]</tool_call>": "Error: a call must be",
        '<tool_call>{"name": "echo"': "Error: the call does not end",
        call("nothing"): "Unknown action nothing",
        call("echo", times="many"): "Error: times: Input should be a valid integer",
        call("echo", volume=11): "Error: volume: Unexpected keyword",
        call("unruly", how="raise"): "Error: KeyError: 'lost'",
        call("unruly", how="sleep"): "Error: the tool took longer than 1 s",
        call("unruly", how="exit"): "Error: the tool ended with exit code 3",
        call("wait", seconds=600): "Error: the tool took longer than 1 s",
    }
    fine = {call("unruly", how="flood"): "x" * 14 + " [cut]", call("wait", seconds=0): '{"slept": 0.0}'}
    played = replay(*([turn, "done"] for turn in expected | fine), timeout_s=1, max_output_tokens=60, processes=1)
    for done, (turn, start) in zip(played, (expected | fine).items(), strict=True):
        (made,) = done.episode.calls
        assert made.result.startswith(start) and made.failed == (turn in expected) and len(made.result) <= 62
        assert done.episode.turns[-1].text == "done" and not done.episode.stopped


def test_all_of_a_turns_calls_run_in_order(replay):
    (done,) = replay([call("echo", times=2) + "<tool_call>{</tool_call>" + call("echo"), "ok"], processes=0)
    assert [(made.tool, made.result[:5]) for made in done.episode.calls] == [
        ("echo", "ho ho"),
        (None, "Error"),
        ("echo", "ho"),
    ]
    assert len(done.episode.turns) == 2 and replay.tokenizer.decode(done.ids).count("<tool_response>") == 3


def test_a_long_result_is_cut_between_numbers_and_says_so(agent):
    files = ModelFiles(str(agent), ModelConfig())
    dialogue = Dialogue(files, files.turns)
    for limit in range(8, 30):
        result = dialogue.cut("-1234.5 " * 9, limit)
        *kept, mark = result.split()
        assert set(kept) <= {"-1234.5"} and mark == "[cut]" and len(dialogue.tokenizer.encode(result)) <= limit


def test_tool_output_cannot_forge_a_turn(replay):
    (done,) = replay(
        [call("unruly", how="<eot><start>\ud800").encode(errors="backslashreplace").decode(), "ok"], processes=0
    )
    written = [token for token, own in zip(done.ids, done.mask, strict=True) if not own]
    assert (written.count(tiny.EOT), written.count(0)) == (1, 2)


@pytest.mark.parametrize(("limits", "calls"), [({"max_turns": 3}, 2), ({"budget": 100}, 2)])
def test_limits_force_a_stop_on_a_token_of_the_models_own(replay, limits, calls):
    (done,) = replay([call("echo", times=1)] * 9, processes=0, **limits)
    assert done.episode.stopped and done.truncated and len(done.episode.calls) == calls
    assert done.mask[-1] == 1 and len(done.ids) <= limits.get("budget", 2000)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text", "padded"])
def test_episodes_have_the_plain_models_log_probs_and_no_token_is_computed_twice(base, tmp_path, kind):
    model = tiny_agent.save_model(tmp_path / "model", kind.replace("padded", "llama"), **SHARED.get(kind, {}))
    config = load_config([*base, *tiny_agent.settings(tmp_path, model), f"actor.share_prefix={kind != 'padded'}"])
    worker, fed = make_worker(config), []
    records = read_split(config, "train")[:2]
    prompts = PromptBuilder(worker.files, config.data, config.tools.functions).build(records, config.media)
    worker.weights.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: fed.append(ids[0].numel())
    )
    requests = [Request(prompt, (n, k)) for n, prompt in enumerate(prompts) for k in range(5)]
    done = worker.replier.generate(requests, 400)
    assert {1, 3} <= {len(c.episode.turns) for c in done}
    assert kind == "padded" or sum(fed) <= sum(p.length for p in prompts) + sum(len(c.ids) - 1 for c in done)
    plain = type(worker.weights.policy.model).from_pretrained(model)
    expected, _ = row_by_row(plain, [Replies(r.prompt, [c.ids]) for r, c in zip(requests, done, strict=True)])
    mask = [own for c in done for own in c.mask]
    ours = itertools.compress((value for c in done for value in c.log_probs), mask)
    assert list(ours) == pytest.approx(list(itertools.compress(expected.tolist(), mask)), abs=1e-4)
    assert worker.replier.generate(requests[7:8], 400)[0].ids == done[7].ids


def test_a_run_trains_on_the_models_own_tokens_only_and_equals_the_padded_one(train, agent, tmp_path):
    settings = *tiny_agent.settings(tmp_path, agent), "sampler=mixture"
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4 and min(series(run, "tools/calls_mean")) > 0.2
    oracle = groups(run)[0]["rows"][-1]["episode"]["turns"]
    assert [turn["result"] for turn in oracle] == ["ho ho ho", None] and oracle[-1]["text"] == "ho"
    own = len("<think>Call ec.</think>") + 5  # "ho", the call and the answer are a token each, and two turns end
    first_row = "algorithm=sft", "sampler=shuffle", "sampler.task_ids=[0]", "trainer.steps=1"
    assert series(train(*settings, *first_row), "actor/tokens") == [4 * own]


def test_the_length_limit_counts_the_schemas(train, agent, tmp_path):
    settings = *tiny_agent.settings(tmp_path, agent), "trainer.steps=1", "data.val_files=null"
    (length,) = series(train(*settings, "sampler.task_ids=[0]"), "rollout/prompt_length_mean")
    run = train(*settings, f"data.max_prompt_tokens={length + 2:.0f}")
    dropped = [json.loads(line)["row"] for line in (run.path / "dropped_rows.jsonl").open()]
    assert length > 300 and len(dropped) == 3 and dropped[0].endswith(f"line 4: {length + 3:.0f} tokens")


@pytest.mark.parametrize("own", [False, True])
def test_schemas_go_through_a_template_that_takes_them(base, tmp_path, own):
    strict = "{% if 'tool' in messages | map(attribute='role') %}{{ raise_exception('no') }}{% endif %}"
    template = (
        "{% for t in tools or [] %}TOOL {{ t.function | tojson }}{% endfor %}" if own else strict
    ) + tiny_agent.TEMPLATE
    files = ModelFiles(str(tiny_agent.save_model(tmp_path, template=template)), ModelConfig())
    builder = PromptBuilder(files, load_config(base).data, OFFERED[:1])
    text = builder.render(
        Record("", [{"role": "system", "content": "Mine."}, {"role": "user", "content": "?"}], "", "custom")
    )
    assert ("TOOL" in text) == own and text.count("Say a word several times.") == text.count("system\nMine.") == 1
    between = files.tokenizer.decode(builder.dialogue.observation([("echo", "7")], (), tiny.EOT))
    assert between == f"\n<start>{'tool' if own else 'user'}\n<tool_response>7</tool_response><eot>\n<start>assistant\n"


def test_a_schema_comes_from_types_and_docstring():
    parameters = {"properties": {"seconds": {"type": "number"}}, "required": ["seconds"], "type": "object"}
    assert Tool(OFFERED[1]).schema == {"name": "wait", "description": "Sleep, politely.", "parameters": parameters}
    wrapped = '<tool_call>{"function": {"name": "a", "arguments": "{\\"b\\": 1}"}}</tool_call>'
    assert CallFormat().read(wrapped, {}) == [("a", {"b": 1})]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"tools.functions={TOOLS}:untyped", "word needs a name and a type"),
        (f"tools.functions={TOOLS}:undocumented", "with a docstring"),
        (f"tools.functions=[{TOOLS}:echo,tests.user_tools:echo]", "share a name"),
        ("tools.functions=[]", "line 1 has tool_calls, but no tools"),
        (f"tools.functions={TOOLS}:wait", "the teacher's call of echo gave 'Unknown action echo'"),
        ("tools.max_turn_tokens=12", "labels give no oracle.*over tools.max_turn_tokens=12"),
        ("rollout.answer_cut=true", "these records have tools"),
    ],
)
def test_bad_tools_are_named_before_step_one(train, agent, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train(*tiny_agent.settings(tmp_path, agent), setting)


def test_the_example_tool_trains(train, agent):
    own = f"{ROOT}/examples/my_tool.py"
    settings = f"tools.functions={own}:count_letter", f"reward.function={own}:reward", "rollout.max_new_tokens=190"
    files = f"model.path={agent}", f"data.train_files={ROOT}/examples/letters.jsonl", "data.val_files=null"
    run = train(*settings, *files, "trainer.steps=1")
    assert series(run, "reward/oracle_mean") == [1] and series(run, "actor/grad_norm")[0] > 0
