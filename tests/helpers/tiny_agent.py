"""A tiny random model that calls tools: whole calls are single tokens, and few other tokens are ever likely."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orarl.models.tool_calls import write_call
from orarl.runtime.polling import poll
from orarl.types import Call
from tests.helpers import tiny
from tests.helpers.runs import ROOT

TOOLS = ROOT / "tests" / "user_tools.py"
ENVS = ROOT / "tests" / "user_envs.py"
AGENTS = ROOT / "tests" / "user_agents.py"
FRAMEWORK_AGENT = f"{ROOT}/tests/user_framework_agent.py:agent"
CALLS = [write_call(Call("echo", {"times": 1})), write_call(Call("echo", {"times": 3})), "<tool_call>{</tool_call>"]
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def make_tokenizer(template=TEMPLATE, calls=CALLS):
    """Return a byte-level tokenizer with one merge, "ho", and a token for each call."""
    special_tokens = ["<start>", "</s>", "<eot>"]
    tokens = [*special_tokens, "ho", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, [("h", "o")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special_tokens)
    core.add_tokens(calls)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def save_model(folder, kind="llama", template=TEMPLATE, calls=CALLS, likely=("h", "o", "<eot>"), **changes):
    """Save a model that writes little but `calls` and the `likely` tokens. Return its folder."""
    tokenizer = make_tokenizer(template, calls)
    shape = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05, "max_position_embeddings": 4096}
    model = tiny.make_model(kind, vocab_size=len(tokenizer), **shape | changes)
    likely_ids = tokenizer.convert_tokens_to_ids([*calls, *likely])
    with torch.no_grad():  # Every position has feature 0, so the head reads it as a bias.
        model.get_input_embeddings().weight[:, 0] = 3
        model.lm_head.weight[:, 0] = -0.5
        model.lm_head.weight[likely_ids, 0] = 0.6
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def settings(folder, model):
    """Write six records with a teacher's calls of `echo`, and return the overrides of a run on them."""
    echo = {"name": "echo", "arguments": {"times": 3}}
    rows = [{"prompt": "Go" + "!" * n, "answer": "ho", "tool_calls": [echo] * (1 + n % 2)} for n in range(6)]
    path = tiny.write_jsonl(folder / "calls.jsonl", rows)
    return (
        f"model.path={model}",
        f"data.train_files={path}",
        f"data.val_files={path}",
        "actor.lr=1e-4",
        f"tools.functions={TOOLS}:echo",
        f"reward.function={TOOLS}:reward",
        "tools.processes=0",
        "rollout.max_new_tokens=200",
        "tools.max_turn_tokens=26",
        "tools.max_turns=4",
        "rollout.n=4",
        "trainer.steps=2",
    )


def in_environment(model, environment=f"env.factory={ENVS}:Counter"):
    """Return the overrides of a run in the environment that the override `environment` names."""
    return (
        f"model.path={model}",
        "data.train_files=generated:episodes:8",
        "data.val_files=generated:episodes:3",
        "rollout.max_new_tokens=300",
        "tools.max_turn_tokens=26",
        "tools.max_turns=3",
        "rollout.n=4",
        "actor.lr=1e-4",
        "trainer.steps=2",
        environment,
    )


def with_agent(folder, model, agent=f"{AGENTS}:two_contexts"):
    """Write four prompts, and return the overrides of a run of this agent on them."""
    path = tiny.write_jsonl(folder / "agent.jsonl", [{"prompt": "Go" + "!" * n} for n in range(4)])
    return (
        f"model.path={model}",
        f"env.agent={agent}",
        f"data.train_files={path}",
        f"data.val_files={path}",
        "algorithm=grpo",
        "rollout.max_new_tokens=1500",
        "tools.max_turn_tokens=26",
        "rollout.n=4",
        "actor.lr=1e-4",
        "trainer.steps=2",
    )


@contextmanager
def openenv_server(kind, capacity):
    """Start one of the real servers in tests/openenv_server.py, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_up():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, ROOT / "tests/openenv_server.py", kind, str(port), str(capacity)]
    with subprocess.Popen(command) as server:
        try:
            assert poll(is_up, lambda up: up or server.poll() is not None, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
