"""Time an agent whose ten calls each repeat a context of 2,000 tokens, in our packed tree and as separate rows.

A last row times 64 agents that mostly wait.

python scripts/benchmarks/agent_calls.py [MODEL]
"""

import random
import sys
import tempfile
import time
from typing import Any

from openai import OpenAI

CALLS = 10
CONTEXT_WORDS = 2000  # each is one of SmolLM2's tokens
SENTENCE = "the river rose over a stone bridge and children watched from their school while boats went past"
WAITING_GROUPS = 32  # of two episodes
LONGEST_WAIT_S = 20


def agent(record: dict[str, Any], base_url: str, api_key: str) -> float:
    """Ask ten questions about the record's text, each in a context of its own."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    answers = []
    for number in range(CALLS):
        messages: Any = [{"role": "user", "content": f"{record['prompt']}\n\nWhat does sentence {number + 1} say?"}]
        completion = client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
        answers.append(completion.choices[0].message.content or "")
    return len("".join(answers)) / 100


def waiting_agent(record: dict[str, Any], base_url: str, api_key: str) -> float:
    """Make two short calls, and wait between them. The slowest waits for `LONGEST_WAIT_S`."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: Any = [{"role": "user", "content": "Hello."}]
    client.chat.completions.create(model="policy", messages=messages, max_tokens=2)
    time.sleep(record["wait_s"])
    client.chat.completions.create(model="policy", messages=messages, max_tokens=2)
    return 0.0


def time_step(model: str, records: list[dict[str, Any]], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics of the second step."""
    import orarl

    common = {
        "env.agent": f"{__file__}:agent",
        "tools.max_turns": CALLS,
        "rollout.n": 2,
        "rollout.max_new_tokens": 64,
        "data.prompts_per_step": 1,
        "data.val_share": 0,
        "trainer.steps": 2,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        orarl.Trainer(model, records, algorithm="grpo", output_dir=folder, settings=common | settings) as trainer,
    ):
        trainer.step()
        return trainer.step()


def main() -> None:
    """Print a table with a row for each work."""
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    rng = random.Random(0)
    texts = [{"prompt": " ".join(rng.choices(SENTENCE.split(), k=CONTEXT_WORDS))} for _ in range(2)]
    waits = [
        {"prompt": f"Wait {n}.", "wait_s": LONGEST_WAIT_S * (n + 1) / WAITING_GROUPS} for n in range(WAITING_GROUPS)
    ]
    waiting = {"env.agent": f"{__file__}:waiting_agent", "data.prompts_per_step": WAITING_GROUPS}
    rows: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "Ten calls, in the packed tree": (texts, {}),
        "Ten calls, as separate rows": (texts, {"actor.share_prefix": False}),
        "64 agents that wait": (waits, waiting),
    }
    print("| Work | Sampling | Update | Step |")
    print("|---|---|---|---|")
    for name, (records, settings) in rows.items():
        metrics = time_step(model, records, settings)
        cells = [f"{metrics[f'time/{part}_s']:.1f} s" for part in ("rollout", "update", "step")]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
