"""Time the sampling of long responses, and of responses whose lengths are uneven.

ORARL_DATA=... python scripts/benchmarks/sampling.py [--parts gsm8k uneven]

Each row is a fresh process. A step has 4 prompts with 8 samples each, and the
weights stay as they are. The first steps are warm-up.
"""

import argparse
import dataclasses
import json
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from works import SAMPLES, TEXT_MODEL, WORKS

PROMPTS = 4
NUM_RECORDS = 64  # too few to hold any out for validation
LONG_SHARE = 0.1
LONG_TOKENS = 100
SHORT_TOKENS = 10
VLLM = "vLLM"


class Part(NamedTuple):
    """One workload, and the settings in which it is run."""

    title: str
    max_new_tokens: int
    warm_up_steps: int
    timed_steps: int
    arms: list[str]


PARTS = {
    "gsm8k": Part("GSM8K to 512 tokens", 512, 0, 3, ["", "model.dtype=float32", VLLM]),
    "uneven": Part(
        "One in ten is ten times as long",
        LONG_TOKENS,
        3,
        9,
        ["", "rollout.max_staleness=2", "rollout.max_staleness=2 model.dtype=float32"],
    ),
}


def reward(response: str) -> float:
    """Give equal rewards, so that the update, which is not timed here, has little to do."""
    return 0.0


def make_lengths_uneven() -> None:
    """Limit each sample's tokens by its seed, so that one in ten may be ten times as long as the others."""

    def limited(request: Any) -> Any:
        is_long = random.Random(str(request.seed)).random() < LONG_SHARE
        return dataclasses.replace(request, max_new_tokens=LONG_TOKENS if is_long else SHORT_TOKENS)

    from orarl.trainer.prompt_loader import PromptLoader

    make_requests: Any = PromptLoader.requests

    def uneven_requests(*args: Any) -> Any:
        return [limited(request) for request in make_requests(*args)]

    PromptLoader.requests = uneven_requests  # type: ignore[method-assign,assignment]


def prompts_of(part: str) -> list[Any]:
    """Return more prompts than a run draws."""
    if part == "gsm8k":
        return [row["prompt"] for row in WORKS["long_answers"].rows()[:NUM_RECORDS]]
    return [f"Write a long story about the number {index}." for index in range(NUM_RECORDS)]


def time_ours(name: str, settings: list[str], folder: Path) -> dict[str, float]:
    """Train through the command, and return the mean seconds and tokens of a step's sampling."""
    part = PARTS[name]
    if name == "uneven":
        make_lengths_uneven()
    records = folder / "rows.jsonl"
    records.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts_of(name)))
    sys.argv[1:] = [
        f"data.train_files={records}",
        "data.shuffle=false",
        f"reward.function={Path(__file__).resolve()}:reward",
        "reward.processes=0",
        "algorithm=grpo",
        f"rollout.max_new_tokens={part.max_new_tokens}",
        "actor.lr=0",
        f"trainer.steps={part.warm_up_steps + part.timed_steps}",
        f"trainer.output_dir={folder / 'run'}",
        *settings,
    ]
    runpy.run_module("orarl.main", run_name="__main__")
    history = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_bytes().splitlines()]
    timed = history[part.warm_up_steps :]
    return {
        "seconds": mean(step["time/rollout_s"] for step in timed),
        "tokens": mean(step["rollout/length_mean"] for step in timed) * PROMPTS * SAMPLES,
    }


def time_vllm(name: str) -> dict[str, float]:
    """Sample the same batches with vLLM alone, after one short batch of warm-up."""
    from trainers import start_vllm
    from vllm import SamplingParams

    part = PARTS[name]
    llm = start_vllm(TEXT_MODEL)
    prompts = prompts_of(name)
    llm.chat(prompts[-PROMPTS:], SamplingParams(n=SAMPLES, max_tokens=4), use_tqdm=False)
    tokens = 0
    start = time.perf_counter()
    for step in range(part.timed_steps):
        batch = prompts[step * PROMPTS : (step + 1) * PROMPTS]
        parameters = SamplingParams(n=SAMPLES, max_tokens=part.max_new_tokens, logprobs=0, detokenize=False)
        for result in llm.chat(batch, parameters, use_tqdm=False):
            tokens += sum(len(output.token_ids) for output in result.outputs)
    return {"seconds": (time.perf_counter() - start) / part.timed_steps, "tokens": tokens / part.timed_steps}


def time_in_child(part: str, arm: str) -> dict[str, float]:
    """Run one row in a fresh process."""
    printed = subprocess.check_output([sys.executable, __file__, f"--parts={part}", f"--child={arm}"], text=True)
    return json.loads([line for line in printed.splitlines() if line.startswith('{"')][-1])


def main() -> None:
    """Print the table or, in a child process, one row's figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child is not None:
        (part,) = arguments.parts
        with tempfile.TemporaryDirectory() as folder:
            is_vllm = arguments.child == VLLM
            figures = time_vllm(part) if is_vllm else time_ours(part, arguments.child.split(), Path(folder))
        print("\n" + json.dumps(figures))
        return

    print("| Responses | Sampler | Seconds a step | Tokens a step |")
    print("|---" * 4 + "|")
    for part in arguments.parts:
        for arm in PARTS[part].arms:
            figures = time_in_child(part, arm)
            cells = [PARTS[part].title, arm or "the defaults", f"{figures['seconds']:.2f}", f"{figures['tokens']:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
