"""The workloads that speed.py times, each with its model, its rows and its token limit.

This file is also copied into checkouts of earlier releases, so it imports orarl only inside the function that needs it.
"""

import json
import os
import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

Rows = list[dict[str, Any]]

SAMPLES = 8  # for each prompt
LR = 2e-5
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

QUESTIONS_PER_CONTEXT = 4
QUESTION_START = "\n\nQuestion"  # in a prompt of XQuAD, after its paragraph
LONG_PROMPT_WORDS = 1400  # about 2,000 tokens
NUM_CLIPS = 16
GENERATED_QUESTIONS_PER_CLIP = 3


class Work(NamedTuple):
    """One workload."""

    rows: Callable[[], Rows]
    prompts: int  # per step
    new_tokens: int
    model: str = TEXT_MODEL
    micro_batches: tuple[int, ...] = (2, 4, 8)  # the sizes that are tried for TRL
    trl: str = "trl:2:vllm"  # TRL's fastest setting


def _read_shuffled(name: str) -> Rows:
    """Return a file's rows in random order. In the file, neighbours share a paragraph, which we would compute once."""
    path = Path(os.environ["ORARL_DATA"], name)
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return random.Random(0).sample(rows, len(rows))


def _paragraph(row: dict[str, Any]) -> str:
    return row["prompt"].partition(QUESTION_START)[0]


def _xquad_rows() -> Rows:
    return _read_shuffled("xquad/train.jsonl")


def _long_prompt_rows() -> Rows:
    """Return XQuAD's questions, each after as many other paragraphs as make a long prompt."""
    rows = _xquad_rows()
    paragraphs = sorted({_paragraph(row) for row in rows})
    generator = random.Random(0)
    for row in rows:
        filler_words = "\n\n".join(generator.sample(paragraphs, 30)).split(" ")
        num_filler_words = LONG_PROMPT_WORDS - len(row["prompt"].split())
        row["prompt"] = " ".join(filler_words[:num_filler_words]) + "\n\n" + row["prompt"]
    return rows


def _paragraph_rows() -> Rows:
    """Return four questions on each of XQuAD's paragraphs. Every trainer gets them in this order."""
    rows_by_paragraph: dict[str, Rows] = {}
    for row in _xquad_rows():
        rows_by_paragraph.setdefault(_paragraph(row), []).append(row)
    batches = [
        rows[:QUESTIONS_PER_CONTEXT] for rows in rows_by_paragraph.values() if len(rows) >= QUESTIONS_PER_CONTEXT
    ]

    ordered_rows = []
    for batch in random.Random(0).sample(batches, len(batches)):
        ordered_rows += batch
    return ordered_rows


def _document_rows() -> Rows:
    """Return four questions on each long text."""
    rows = _long_prompt_rows()
    texts = [row["prompt"].rpartition(QUESTION_START)[0] for row in rows]
    for index, row in enumerate(rows):
        question = row["prompt"].removeprefix(texts[index])
        row["prompt"] = texts[index // QUESTIONS_PER_CONTEXT] + question
    return rows


def _long_answer_rows() -> Rows:
    rows = []
    for row in _read_shuffled("gsm8k/train.jsonl"):
        message = {"role": "user", "content": row["question"] + "\nEnd with #### and the number."}
        rows.append({"prompt": [message], "answer": row["answer"], "task": "math"})
    return rows


def _questions_by_clip() -> list[Rows]:
    from orarl.data.generated import shapes

    rows = shapes.rows("train")
    return [list(islice(rows, GENERATED_QUESTIONS_PER_CLIP)) for _ in range(NUM_CLIPS)]


def _video_rows() -> Rows:
    """Return one question on each clip, so that no features are reused from an earlier step."""
    return [questions[0] for questions in _questions_by_clip()]


def _clip_rows() -> Rows:
    """Return four questions on each clip. The fourth is the first in other words."""
    rows = []
    for questions in _questions_by_clip():
        reworded = questions[0] | {"problem": f"{questions[0]['problem']} Look again."}
        rows += [*questions, reworded]
    return rows


WORKS = {
    "xquad": Work(_xquad_rows, prompts=4, new_tokens=16, trl="trl:4:vllm"),
    "long_prompts": Work(_long_prompt_rows, prompts=1, new_tokens=16, micro_batches=(1, 2), trl="trl:1:vllm"),
    "long_answers": Work(_long_answer_rows, prompts=4, new_tokens=128),
    "video": Work(_video_rows, prompts=1, new_tokens=4, model=VIDEO_MODEL),
    "paragraphs": Work(_paragraph_rows, prompts=4, new_tokens=16),
    "document": Work(_document_rows, prompts=4, new_tokens=16, micro_batches=(1, 2), trl="trl:1:vllm"),
    "clip": Work(_clip_rows, prompts=4, new_tokens=4, model=VIDEO_MODEL),
}
