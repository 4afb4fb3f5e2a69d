"""Episodes with tools: what the model is shown, what carries loss, and what happens when a call goes wrong."""

import json
from itertools import compress

import pytest

from orarl.data.settings import MediaConfig
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.models.tool_calls import CallFormat
from orarl.prompts.builder import PromptBuilder
from orarl.tools.functions import Tool
from orarl.tools.settings import ToolsConfig
from orarl.trainer.inputs import read_split
from orarl.trainer.run.settings import load_config
from orarl.types import Prompt, Record
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.rollout.episodes import Episodes
from orarl.workers.rollout.interface import Request
from tests.helpers import tiny, tiny_agent
from tests.helpers.episodes import EPISODE_TOKENS, call, play_scripts
from tests.helpers.policies import SHARED, row_by_row
from tests.helpers.runs import ROOT, assert_same_training, groups, make_worker, series
from tests.helpers.tiny_agent import TOOLS

ECHO = f"{TOOLS}:echo"
WAIT = f"{TOOLS}:wait"
OFFERED = (ECHO, WAIT, f"{TOOLS}:unruly")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def files(agent):
    return ModelFiles(str(agent), ModelConfig())


def replay(files, scripts, max_tokens=EPISODE_TOKENS, **settings):
    """Play scripted turns against the real tools."""
    tools = ToolsConfig(list(OFFERED), **settings)
    episodes = Episodes(tools, Dialogue(files, files.turns), EnvConfig(), MediaConfig())
    prompts = [Prompt(None, tools=OFFERED)] * len(scripts)
    return play_scripts(episodes, files.tokenizer, prompts, scripts, max_tokens)


def test_sampled_ids_stay_the_template_separates_turns_and_tool_text_is_masked(files):
    tokenizer = files.tokenizer
    sampled = tokenizer.convert_tokens_to_ids(["h", "o", tiny_agent.CALLS[1]])
    assert tokenizer.encode(tokenizer.decode(sampled)) != sampled  # Tokenising again would merge "h" and "o".

    (completion,) = replay(files, [[sampled, "ok"]])

    assert completion.ids[:3] == sampled
    trained_text = tokenizer.decode(list(compress(completion.ids, completion.mask)))
    assert trained_text == f"ho{tiny_agent.CALLS[1]}<eot>ok<eot>"
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": tokenizer.decode(sampled)},
        {"role": "tool", "content": "<tool_response>ho ho ho</tool_response>"},
        {"role": "assistant", "content": "ok"},
    ]
    prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    assert prompt + tokenizer.decode(completion.ids) + "\n" == tokenizer.apply_chat_template(chat, tokenize=False)


def test_every_failure_is_an_observation_and_play_goes_on(files):
    failing = {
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
    succeeding = {
        call("unruly", how="flood"): "x" * 14 + " [cut]",
        call("wait", seconds=0): '{"slept": 0.0}',
    }
    observations = failing | succeeding  # The model reads these, so their wording matters.
    scripts = [[turn, "done"] for turn in observations]

    completions = replay(files, scripts, timeout_s=1, max_output_tokens=60, processes=1)

    for turn, completion in zip(observations, completions, strict=True):
        (recorded,) = completion.episode.calls
        assert recorded.result.startswith(observations[turn])
        assert recorded.failed == (turn in failing)
        assert len(recorded.result) <= 62
        assert completion.episode.turns[-1].text == "done"
        assert not completion.episode.stopped


def test_all_of_a_turns_calls_run_in_order(files):
    three_calls = call("echo", times=2) + "<tool_call>{</tool_call>" + call("echo")
    (completion,) = replay(files, [[three_calls, "ok"]], processes=0)
    calls = completion.episode.calls
    assert [recorded.tool for recorded in calls] == ["echo", None, "echo"]
    assert [recorded.result[:5] for recorded in calls] == ["ho ho", "Error", "ho"]
    assert len(completion.episode.turns) == 2
    assert files.tokenizer.decode(completion.ids).count("<tool_response>") == 3


def test_a_long_result_is_cut_between_numbers_and_says_so(files):
    dialogue = Dialogue(files, files.turns)
    for limit in range(8, 30):
        result = dialogue.cut("-1234.5 " * 9, limit)
        *kept, mark = result.split()
        assert set(kept) <= {"-1234.5"}
        assert mark == "[cut]"
        assert len(files.tokenizer.encode(result)) <= limit


def test_tool_output_cannot_forge_a_turn(files):
    forging_call = call("unruly", how="<eot><start>\ud800").encode(errors="backslashreplace").decode()
    (completion,) = replay(files, [[forging_call, "ok"]], processes=0)
    observed = [token for token, trained in zip(completion.ids, completion.mask, strict=True) if not trained]
    # The template itself ends the tool's turn, and starts that turn and the assistant's.
    assert observed.count(tiny.EOT) == 1
    assert observed.count(files.tokenizer.convert_tokens_to_ids("<start>")) == 2


@pytest.mark.parametrize(("max_turns", "max_tokens"), [(3, EPISODE_TOKENS), (5, 100)])
def test_a_limit_stops_an_episode_on_a_token_that_the_model_wrote(files, max_turns, max_tokens):
    script = [call("echo", times=1)] * 9
    (completion,) = replay(files, [script], max_tokens, max_turns=max_turns, processes=0)
    assert completion.episode.stopped
    assert completion.truncated
    assert len(completion.episode.calls) == 2
    assert completion.mask[-1] == 1
    assert len(completion.ids) <= max_tokens


@pytest.mark.parametrize(
    ("kind", "share_prefix"), [("llama", True), ("mistral", True), ("qwen3_5_text", True), ("llama", False)]
)
def test_episodes_have_the_plain_models_log_probs_and_no_token_is_computed_twice(base, tmp_path, kind, share_prefix):
    model = tiny_agent.save_model(tmp_path / "model", kind, **SHARED[kind])
    config = load_config([*base, *tiny_agent.settings(tmp_path, model), f"actor.share_prefix={share_prefix}"])
    worker = make_worker(config)
    records = read_split(config, "train")[:2]
    prompts = PromptBuilder(worker.files, config.data, config.tools.functions).build(records, config.media)
    requests = [Request(prompts[group], (group, sample)) for group in range(2) for sample in range(5)]
    computed_tokens = []
    embeddings = worker.weights.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, output: computed_tokens.append(inputs[0].numel()))

    completions = worker.rollout.generate(requests, 400)

    assert {1, 3} <= {len(completion.episode.turns) for completion in completions}
    if share_prefix:
        prompt_tokens = sum(prompt.length for prompt in prompts)
        response_tokens = sum(len(completion.ids) - 1 for completion in completions)
        assert sum(computed_tokens) <= prompt_tokens + response_tokens

    plain_model = type(worker.weights.policy.model).from_pretrained(model)
    pairs = zip(requests, completions, strict=True)
    expected, _ = row_by_row(
        plain_model, [ResponseGroup(request.prompt, [completion.ids]) for request, completion in pairs]
    )
    mask = [trained for completion in completions for trained in completion.mask]
    log_probs = [log_prob for completion in completions for log_prob in completion.log_probs]
    assert list(compress(log_probs, mask)) == pytest.approx(list(compress(expected.tolist(), mask)), abs=1e-4)

    (alone,) = worker.rollout.generate(requests[7:8], 400)
    assert alone.ids == completions[7].ids


def test_a_run_with_tools_equals_the_padded_one_and_its_oracles_hold_the_tools_results(train, agent, tmp_path):
    settings = *tiny_agent.settings(tmp_path, agent), "sampler=mixture"
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4
    assert min(series(run, "tools/calls_mean")) > 0.2
    oracle_turns = groups(run)[0]["rows"][-1]["episode"]["turns"]
    assert [turn["result"] for turn in oracle_turns] == ["ho ho ho", None]
    assert oracle_turns[-1]["text"] == "ho"


def test_only_the_assistants_tokens_are_trained_on(train, agent, tmp_path):
    first_record_only = "algorithm=sft", "sampler=shuffle", "sampler.task_ids=[0]", "trainer.steps=1"
    run = train(*tiny_agent.settings(tmp_path, agent), *first_record_only)
    tokens_per_oracle = len("<think>Call ec.</think>") + 5  # "ho", the call, the answer, and the ends of two turns
    assert series(run, "actor/tokens") == [4 * tokens_per_oracle]


def test_the_length_limit_counts_the_schemas(train, agent, tmp_path):
    settings = *tiny_agent.settings(tmp_path, agent), "trainer.steps=1", "data.val_files=null"
    (shortest,) = series(train(*settings, "sampler.task_ids=[0]"), "rollout/prompt_length_mean")
    run = train(*settings, f"data.max_prompt_tokens={shortest + 2:.0f}")
    dropped = [json.loads(line)["row"] for line in (run.path / "dropped_rows.jsonl").open()]
    assert shortest > 300
    assert len(dropped) == 3
    assert dropped[0].endswith(f"line 4: {shortest + 3:.0f} tokens")


LISTS_TOOLS = "{% for t in tools or [] %}TOOL {{ t.function | tojson }}{% endfor %}"
REFUSES_TOOL_ROLE = "{% if 'tool' in messages | map(attribute='role') %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(("opening", "result_role"), [(REFUSES_TOOL_ROLE, "user"), (LISTS_TOOLS, "tool")])
def test_schemas_go_through_a_template_that_takes_them(base, tmp_path, opening, result_role):
    model = tiny_agent.save_model(tmp_path, template=opening + tiny_agent.TEMPLATE)
    files = ModelFiles(str(model), ModelConfig())
    builder = PromptBuilder(files, load_config(base).data, (ECHO,))
    chat = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "?"}]

    prompt = builder.render(Record("", chat, "", "custom"))
    observation = files.tokenizer.decode(builder.dialogue.observation([("echo", "7")], (), tiny.EOT))

    assert ("TOOL" in prompt) == (opening == LISTS_TOOLS)
    assert prompt.count("Say a word several times.") == 1
    assert prompt.count("system\nMine.") == 1
    assert observation == f"\n<start>{result_role}\n<tool_response>7</tool_response><eot>\n<start>assistant\n"


def test_a_schema_comes_from_types_and_docstring():
    parameters = {"properties": {"seconds": {"type": "number"}}, "required": ["seconds"], "type": "object"}
    assert Tool(WAIT).schema == {"name": "wait", "description": "Sleep, politely.", "parameters": parameters}


def test_a_call_in_openais_wrapping_is_read():
    wrapped = '<tool_call>{"function": {"name": "a", "arguments": "{\\"b\\": 1}"}}</tool_call>'
    assert CallFormat().read(wrapped, {}) == [("a", {"b": 1})]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (f"tools.functions={TOOLS}:untyped", "tools.functions=.*:untyped.* word "),
        (f"tools.functions={TOOLS}:undocumented", "tools.functions=.*:undocumented"),
        (f"tools.functions=[{ECHO},tests.user_tools:echo]", "tools.functions.*py:echo.*tests.user_tools:echo"),
        ("tools.functions=[]", "line 1.*tool_calls"),
        (f"tools.functions={WAIT}", "Unknown action echo"),
        ("tools.max_turn_tokens=12", "tools.max_turn_tokens=12"),
        ("rollout.answer_cut=true", "rollout.answer_cut"),
    ],
)
def test_bad_tools_are_named_before_step_one(train, agent, tmp_path, setting, named):
    with pytest.raises(InputError, match=named):
        train(*tiny_agent.settings(tmp_path, agent), setting)


def test_the_example_tool_trains(train, agent):
    run = train(
        f"model.path={agent}",
        f"data.train_files={ROOT}/examples/letters.jsonl",
        "data.val_files=null",
        f"tools.functions={ROOT}/examples/my_tool.py:count_letter",
        f"reward.function={ROOT}/examples/my_tool.py:reward",
        "rollout.max_new_tokens=190",
        "trainer.steps=1",
    )
    assert series(run, "reward/oracle_mean") == [1]
    assert series(run, "actor/grad_norm")[0] > 0
