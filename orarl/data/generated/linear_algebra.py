"""Problems of one to three chained matrix operations, with the teacher's calls."""

import json
import math
import random
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from orarl.data.generated import matrices

T, C, D, TR, F, R = TOOLS = (
    *("matrix_transpose", "matrix_cofactor", "determinant"),
    *("matrix_trace", "frobenius_norm", "matrix_rank"),
)
WORDS = {T: "transpose", C: "cofactor matrix", D: "determinant", TR: "trace", F: "Frobenius norm", R: "rank"}
CHAINS = (*((tool,) for tool in TOOLS), (T, D), (C, TR), (C, R), (T, F), (T, C, R), (C, T, TR), (T, C, F))


def rows(split: str, seed: int = 0) -> Iterator[dict[str, Any]]:
    """The chains take turns. A matrix belongs to one split for good, so no problem is in both."""
    for index in count():
        for chain in CHAINS:
            generator = random.Random(f"{seed} {chain} {index}")
            matrix = _matrix(generator, chain)
            while (zlib.crc32(json.dumps(matrix).encode()) % 5 == 0) != (split == "val"):
                matrix = _matrix(generator, chain)
            yield _problem(matrix, chain)


def _matrix(generator: random.Random, chain: tuple[str, ...]) -> list[list[int]]:
    hard = len(chain) == 3
    height, width = (2, 2) if hard else (generator.randint(2, 3), generator.randint(2, 3))
    width = height if {C, D, TR} & set(chain) else width
    bound = math.ceil(10 ** generator.uniform(*((0.3, 0.6) if hard else (1.2, 1.5))) / 2)
    return [[generator.randint(-bound, bound) for _ in range(width)] for _ in range(height)]


def _problem(matrix: Any, chain: tuple[str, ...]) -> dict[str, Any]:
    value, calls, results = matrix, [], []
    for tool in chain:
        calls.append({"name": tool, "arguments": {"matrix": value}})
        value = getattr(matrices, tool)(value)
        results.append(json.dumps(value))
    steps = "".join(f", then the {WORDS[tool]} of that" for tool in chain[1:])
    return {
        "question": f"Let A = {json.dumps(matrix)}. Find the {WORDS[chain[0]]} of A{steps}.",
        "answer": results[-1],
        "tool_calls": calls,
        "tool_results": results,
        "task": "linear_algebra",
        "source": f"level {len(chain)}",
    }
