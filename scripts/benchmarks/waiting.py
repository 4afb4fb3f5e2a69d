"""What is spent on waiting for the slowest: a step with a slow judge, and a validation with a few long replies.

python scripts/benchmarks/waiting.py. To time another commit, put its checkout on PYTHONPATH.
"""

import asyncio
import json
import random
import runpy
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any


async def judge(response: str) -> float:
    await asyncio.sleep(1)
    return len(response) % 3


def main() -> None:
    from orarl.process import prepare_process
    from orarl.workers.group import WorkerGroup

    prepare_process()
    generate, seconds = WorkerGroup.generate, []

    def mixed(self: WorkerGroup, requests: list[Any], *args: Any, **options: Any) -> Any:
        """A reply in ten may be ten times as long as the others."""
        limits = (100 if random.Random(str(request.seed)).random() < 0.1 else 10 for request in requests)
        start = time.perf_counter()
        done = generate(self, [replace(r, limit=n) for r, n in zip(requests, limits, strict=True)], *args, **options)
        seconds.append((time.perf_counter() - start) * options.get("greedy", False))
        return done

    WorkerGroup.generate = mixed  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"prompt": f"Write a long story about the number {n}."}) + "\n" for n in range(256))
        (path := Path(folder, "rows.jsonl")).write_text("".join(rows))
        data = f"data.train_files={path}", f"data.val_files={path}", "validation.before_training=false"
        reward = f"reward.function={__file__}:judge", "algorithm=grpo", "reward.concurrency=8"
        more = "rollout.max_new_tokens=100", "actor.lr=0", "trainer.steps=1", f"trainer.output_dir={folder}/run"
        sys.argv[1:] = [*data, *reward, *more]
        runpy.run_module("orarl.main", run_name="__main__")
        step = json.loads(Path(folder, "run", "metrics.jsonl").read_bytes())
    print(f"Sampling {step['time/rollout_s']:.1f} s, and then {step['time/reward_s']:.1f} s of waiting for the judge")
    print(f"Answering 256 validation records: {sum(seconds):.1f} s")


if __name__ == "__main__":
    main()
