"""The works that speed.py times: a model, rows and a token limit."""

import json
import os
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

Rows = list[dict[str, Any]]
SAMPLES, LR = 8, 2e-5


class Work(NamedTuple):
    rows: Callable[[], Rows]
    prompts: int  # per step
    new_tokens: int
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    micro_batches: tuple[int, ...] = (2, 4, 8)  # the rows that TRL tries
    trl: str = "trl:2:vllm"  # its fastest setting


def _read(name: str) -> Rows:
    """Shuffled: in the file, neighbours share their paragraph, which we would compute once."""
    rows = [json.loads(line) for line in Path(os.environ["ORARL_DATA"], name).read_bytes().splitlines()]
    return random.Random(0).sample(rows, len(rows))


def xquad() -> Rows:
    return _read("xquad/train.jsonl")


def long_prompts() -> Rows:
    """Each question comes after other paragraphs, about 2,000 tokens in all."""
    rows, generator = xquad(), random.Random(0)
    paragraphs = sorted({row["prompt"].partition("\n\nQuestion")[0] for row in rows})
    for row in rows:
        others = "\n\n".join(generator.sample(paragraphs, 30)).split(" ")
        row["prompt"] = " ".join(others[: 1400 - len(row["prompt"].split())]) + "\n\n" + row["prompt"]
    return rows


def paragraphs() -> Rows:
    """Four questions on each of XQuAD's paragraphs. Every trainer gets them in this order."""
    by_paragraph: dict[str, Rows] = {}
    for row in xquad():
        by_paragraph.setdefault(row["prompt"].partition("\n\nQuestion")[0], []).append(row)
    steps = [rows[:4] for rows in by_paragraph.values() if len(rows) >= 4]
    return [row for step in random.Random(0).sample(steps, len(steps)) for row in step]


def document() -> Rows:
    """Four questions on each text of about 2,000 tokens."""
    rows = long_prompts()
    texts = [row["prompt"].rpartition("\n\nQuestion")[0] for row in rows]
    return [row | {"prompt": texts[n // 4] + row["prompt"].removeprefix(texts[n])} for n, row in enumerate(rows)]


def long_answers() -> Rows:
    ask = "\nEnd with #### and the number."
    rows = _read("gsm8k/train.jsonl")
    return [
        {"prompt": [{"role": "user", "content": r["question"] + ask}], "answer": r["answer"], "task": "math"}
        for r in rows
    ]


def video() -> Rows:
    """Every row has a clip of its own, so no features are reused from an earlier step."""
    from orarl.data.generated import shapes

    return list(islice(shapes.rows("train"), 0, 48, 3))


def clip() -> Rows:
    """Four questions on each clip."""
    from orarl.data.generated import shapes

    rows = list(islice(shapes.rows("train"), 48))
    steps = ([*rows[n : n + 3], rows[n] | {"problem": f"{rows[n]['problem']} Look again."}] for n in range(0, 48, 3))
    return [row for step in steps for row in step]


VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WORKS = {
    "xquad": Work(xquad, 4, 16),
    "long_prompts": Work(long_prompts, 1, 16, micro_batches=(1, 2), trl="trl:1:vllm"),
    "long_answers": Work(long_answers, 4, 128),
    "video": Work(video, 1, 4, VIDEO_MODEL),
    "paragraphs": Work(paragraphs, 4, 16),
    "document": Work(document, 4, 16, micro_batches=(1, 2), trl="trl:1:vllm"),
    "clip": Work(clip, 4, 4, VIDEO_MODEL),
}
