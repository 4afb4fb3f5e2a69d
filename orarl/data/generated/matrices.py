"""The six tools of task `linear_algebra`. They compute with fractions, and round only what they return."""

import math
from fractions import Fraction

Matrix = list[list[float]]
Exact = list[list[Fraction]]
MAX_SIDE = 10


def matrix_transpose(matrix: Matrix) -> Matrix:
    """The transpose of a matrix."""
    return [[_entry(x) for x in column] for column in zip(*_exact(matrix), strict=True)]


def matrix_cofactor(matrix: Matrix) -> Matrix:
    """The cofactor matrix of a square matrix."""
    rows = _exact(matrix, square=True)

    def minor(i: int, j: int) -> Fraction:
        return _eliminate([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])[1]

    return [[_entry((-1) ** (i + j) * minor(i, j)) for j in range(len(rows))] for i in range(len(rows))]


def determinant(matrix: Matrix) -> float:
    """The determinant of a square matrix."""
    return float(round(_eliminate(_exact(matrix, square=True))[1], 2))


def matrix_trace(matrix: Matrix) -> float:
    """The trace of a square matrix."""
    return float(round(sum(row[i] for i, row in enumerate(_exact(matrix, square=True))), 2))


def frobenius_norm(matrix: Matrix) -> float:
    """The Frobenius norm of a matrix."""
    squares = sum(x * x for row in _exact(matrix) for x in row)
    return (math.isqrt(math.floor(40000 * squares)) + 1) // 2 / 100


def matrix_rank(matrix: Matrix) -> int:
    """The rank of a matrix."""
    return _eliminate(_exact(matrix))[0]


def _exact(matrix: Matrix, square: bool = False) -> Exact:
    if not matrix or not matrix[0] or any(len(row) != len(matrix[0]) for row in matrix):
        raise ValueError("the matrix must be a list of rows of one length")
    if max(len(matrix), len(matrix[0])) > MAX_SIDE:
        raise ValueError(f"the matrix may have at most {MAX_SIDE} rows and columns")
    if square and len(matrix) != len(matrix[0]):
        raise ValueError("the matrix must be square")
    if not all(x == 0 or 1e-15 < abs(x) < 1e15 for row in matrix for x in row):
        raise ValueError("an entry must be 0, or between 1e-15 and 1e15 in size")
    return [[Fraction(str(x)) for x in row] for row in matrix]


def _entry(value: Fraction) -> float:
    rounded = round(value, 2)
    return int(rounded) if rounded.denominator == 1 else float(rounded)


def _eliminate(matrix: Exact) -> tuple[int, Fraction]:
    """The rank, and the determinant of a square matrix."""
    rows, rank, product = matrix, 0, Fraction(1)
    for column in range(len(matrix[0]) if matrix else 0):
        found = next((number for number, row in enumerate(rows) if row[column]), None)
        if found is None:
            product = Fraction(0)
            continue
        pivot, others = rows[found], rows[:found] + rows[found + 1 :]
        rows = [[x - y * row[column] / pivot[column] for x, y in zip(row, pivot, strict=True)] for row in others]
        rank, product = rank + 1, product * pivot[column] * (-1) ** found
    return rank, product
