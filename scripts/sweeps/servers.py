"""Check that an export gives the responses that its validation gave.

python scripts/sweeps/servers.py RUN [--llama-cpp BIN --converter FILE]

It exports the last step of a run on text, and asks the validation's questions through transformers, through vLLM's
server, and converted for llama.cpp. The servers get chat messages, and listen on loopback.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
from tenacity import Retrying, stop_after_delay, wait_fixed
from transformers import pipeline

from orarl.config.schema import KEYS, Config
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.trainer.inputs import read_split
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.inherited import saved_settings
from orarl.types import Messages

HOST = "127.0.0.1"
STARTUP_TIMEOUT_S = 400
SERVER_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "TORCHDYNAMO_DISABLE": "1"}


def ask_transformers(model: str, chats: list[Messages], max_tokens: int) -> list[str]:
    """Return the greedy responses of a transformers pipeline."""
    generate = pipeline("text-generation", model)
    responses = []
    for chat in chats:
        (output,) = generate(chat, max_new_tokens=max_tokens, do_sample=False)
        responses.append(output["generated_text"][-1]["content"])
    return responses


def ask_server(command: list[str], chats: list[Messages], max_tokens: int) -> list[str]:
    """Start an OpenAI-compatible server with this command, return its greedy responses, and stop it."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://{HOST}:{port}"
    server = psutil.Popen(
        [*command, "--host", HOST, "--port", str(port)], stdout=sys.stderr, env=os.environ | SERVER_ENVIRONMENT
    )
    try:
        retry = Retrying(stop=stop_after_delay(STARTUP_TIMEOUT_S), wait=wait_fixed(2))
        retry(urllib.request.urlopen, f"{address}/health")
        return [_complete_chat(address, chat, max_tokens) for chat in chats]
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


def _complete_chat(address: str, chat: Messages, max_tokens: int) -> str:
    body = json.dumps({"messages": chat, "temperature": 0, "max_tokens": max_tokens}).encode()
    request = urllib.request.Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def vllm_command(model: str) -> list[str]:
    """Return the command that serves the model with vLLM."""
    server = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    return [*server, "--model", model, "--enforce-eager", "--dtype", "float32", "--max-model-len", "2048"]


def convert_to_gguf(converter: Path, model: str) -> str:
    """Convert the model for llama.cpp in float32, and return the new file, which lies beside it."""
    gguf_file = f"{model}.gguf"
    subprocess.run([sys.executable, str(converter), model, "--outfile", gguf_file, "--outtype", "f32"], check=True)
    return gguf_file


def print_agreement(name: str, responses: list[str], expected: list[str]) -> None:
    """Print how many of an engine's responses are those of the validation."""
    num_same = sum(response == wanted for response, wanted in zip(responses, expected, strict=True))
    print(f"{name}: {num_same} of {len(expected)} responses are the same", flush=True)


def main() -> None:
    """Export the run that the command line names, and compare each engine with its last validation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="The folder that holds llama-server.")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py, which needs gguf.")
    arguments = parser.parse_args()

    run = RunFolder(arguments.run)
    config = Config().with_settings(saved_settings(run, list(KEYS)))
    last_step = run.checkpoints.steps()[-1]
    expected = [row["response"] for row in run.answers(last_step)]
    max_tokens = config.rollout.token_limit

    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/model"
        subprocess.run([sys.executable, "-m", "orarl.export", str(run.path), "--to", model], check=True)
        prompt_builder = PromptBuilder(ModelFiles(model, config.model), config.data)
        chats = [prompt_builder.messages(record) for record in read_split(config, "val")]

        print_agreement("transformers", ask_transformers(model, chats, max_tokens), expected)
        print_agreement("vLLM", ask_server(vllm_command(model), chats, max_tokens), expected)
        if arguments.llama_cpp:
            gguf_file = convert_to_gguf(arguments.converter, model)
            command = [str(arguments.llama_cpp / "llama-server"), "--jinja", "-m", gguf_file]
            print_agreement("llama.cpp", ask_server(command, chats, max_tokens), expected)


if __name__ == "__main__":
    main()
