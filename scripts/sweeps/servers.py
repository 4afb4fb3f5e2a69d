"""Does an export answer as its validation did?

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
from collections.abc import Iterator
from pathlib import Path

import psutil
from tenacity import Retrying, stop_after_delay, wait_fixed
from transformers import pipeline

from orarl.config.schema import KEYS, Config
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.trainer.build import read_split
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.inherited import saved_settings
from orarl.types import Messages


def served(command: list[str], chats: list[Messages], limit: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1", "TORCHDYNAMO_DISABLE": "1"}
    server = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=sys.stderr, env=settings)
    try:
        Retrying(stop=stop_after_delay(400), wait=wait_fixed(2))(
            urllib.request.urlopen, f"http://127.0.0.1:{port}/health"
        )
        for chat in chats:
            body = json.dumps({"messages": chat, "temperature": 0, "max_tokens": limit}).encode()
            asked = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"}
            )
            yield json.load(urllib.request.urlopen(asked))["choices"][0]["message"]["content"]
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-server")
    parser.add_argument(
        "--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py, which needs the package gguf"
    )
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    config = Config().with_settings(saved_settings(run, list(KEYS)))
    expected, limit = [row["response"] for row in run.answers(run.checkpoints.steps()[-1])], config.rollout.token_limit
    with tempfile.TemporaryDirectory() as scratch:
        model, converted = f"{scratch}/model", f"{scratch}/model.gguf"
        subprocess.run([sys.executable, "-m", "orarl.export", str(run.path), "--to", model], check=True)
        prompts = PromptBuilder(ModelFiles(model, config.model), config.data)
        chats = list(map(prompts.messages, read_split(config, "val")))
        plain = pipeline("text-generation", model)
        vllm = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enforce-eager"]
        ways = {
            "transformers": (
                plain(chat, max_new_tokens=limit, do_sample=False)[0]["generated_text"][-1]["content"] for chat in chats
            ),
            "vLLM": served([*vllm, "--dtype", "float32", "--max-model-len", "2048"], chats, limit),
        }
        if arguments.llama_cpp:
            convert = [str(arguments.converter), model, "--outfile", converted, "--outtype", "f32"]
            subprocess.run([sys.executable, *convert], check=True)
            ways["llama.cpp"] = served(
                [str(arguments.llama_cpp / "llama-server"), "--jinja", "-m", converted], chats, limit
            )
        for name, replies in ways.items():
            same = sum(reply == answer for reply, answer in zip(replies, expected, strict=True))
            print(f"{name}: {same} of {len(expected)} replies are the same", flush=True)


if __name__ == "__main__":
    main()
