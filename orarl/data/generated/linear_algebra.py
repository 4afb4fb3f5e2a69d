"""Problems of one to three chained matrix operations, with the tool calls that solve them."""

import json
import math
import random
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from orarl.data.generated import matrices

# Each is the name of a tool in `matrices`.
TRANSPOSE = "matrix_transpose"
COFACTOR = "matrix_cofactor"
DETERMINANT = "determinant"
TRACE = "matrix_trace"
NORM = "frobenius_norm"
RANK = "matrix_rank"

RESULT_NAMES = {
    TRANSPOSE: "transpose",
    COFACTOR: "cofactor matrix",
    DETERMINANT: "determinant",
    TRACE: "trace",
    NORM: "Frobenius norm",
    RANK: "rank",
}
NEEDS_SQUARE_MATRIX = {COFACTOR, DETERMINANT, TRACE}

# A problem applies the tools of one chain in order. Its level is the chain's length.
CHAINS = (
    (TRANSPOSE,),
    (COFACTOR,),
    (DETERMINANT,),
    (TRACE,),
    (NORM,),
    (RANK,),
    (TRANSPOSE, DETERMINANT),
    (COFACTOR, TRACE),
    (COFACTOR, RANK),
    (TRANSPOSE, NORM),
    (TRANSPOSE, COFACTOR, RANK),
    (COFACTOR, TRANSPOSE, TRACE),
    (TRANSPOSE, COFACTOR, NORM),
)
LONGEST_CHAIN = 3
VALIDATION_ONE_IN = 5  # matrices


def rows(split: str, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yield problems without end, with the chains taking turns. No matrix is in both splits."""
    for round_index in count():
        for chain in CHAINS:
            generator = random.Random(f"{seed} {chain} {round_index}")
            matrix = _random_matrix(generator, chain)
            while _is_for_validation(matrix) != (split == "val"):
                matrix = _random_matrix(generator, chain)
            yield _make_problem(matrix, chain)


def _is_for_validation(matrix: list[list[int]]) -> bool:
    checksum = zlib.crc32(json.dumps(matrix).encode())
    return checksum % VALIDATION_ONE_IN == 0


def _random_matrix(generator: random.Random, chain: tuple[str, ...]) -> list[list[int]]:
    """Return a matrix that the chain can be applied to. The longest chains get small ones, with small entries."""
    if len(chain) == LONGEST_CHAIN:
        height = 2
        width = 2
        log10_range = generator.uniform(0.3, 0.6)
    else:
        height = generator.randint(2, 3)
        width = generator.randint(2, 3)
        log10_range = generator.uniform(1.2, 1.5)
    if NEEDS_SQUARE_MATRIX.intersection(chain):
        width = height

    bound = math.ceil(10**log10_range / 2)
    matrix = []
    for _ in range(height):
        matrix.append([generator.randint(-bound, bound) for _ in range(width)])
    return matrix


def _make_problem(matrix: list[list[int]], chain: tuple[str, ...]) -> dict[str, Any]:
    calls = []
    results = []
    value: Any = matrix
    for tool in chain:
        calls.append({"name": tool, "arguments": {"matrix": value}})
        value = getattr(matrices, tool)(value)
        results.append(json.dumps(value))

    later_steps = "".join(f", then the {RESULT_NAMES[tool]} of that" for tool in chain[1:])
    return {
        "question": f"Let A = {json.dumps(matrix)}. Find the {RESULT_NAMES[chain[0]]} of A{later_steps}.",
        "answer": results[-1],
        "tool_calls": calls,
        "tool_results": results,
        "task": "linear_algebra",
        "source": f"level {len(chain)}",
    }
