"""The six tools of the task `linear_algebra`. They compute with fractions, and round only what they return.

The model reads each tool's signature, docstring and error messages, so changing any of those changes the prompts of
stored runs. Runs and exports also store this module's import path.
"""

import math
from fractions import Fraction
from typing import NamedTuple

Matrix = list[list[float]]
ExactMatrix = list[list[Fraction]]

MAX_SIDE = 10
DECIMALS = 2


def matrix_transpose(matrix: Matrix) -> Matrix:
    """The transpose of a matrix."""
    transposed = []
    for column in zip(*_to_fractions(matrix), strict=True):
        transposed.append([_round_entry(entry) for entry in column])
    return transposed


def matrix_cofactor(matrix: Matrix) -> Matrix:
    """The cofactor matrix of a square matrix."""
    rows = _to_fractions(matrix, square=True)
    size = len(rows)
    cofactors = []
    for i in range(size):
        cofactors.append([_round_entry(_cofactor(rows, i, j)) for j in range(size)])
    return cofactors


def determinant(matrix: Matrix) -> float:
    """The determinant of a square matrix."""
    rows = _to_fractions(matrix, square=True)
    return float(round(_eliminate(rows).determinant, DECIMALS))


def matrix_trace(matrix: Matrix) -> float:
    """The trace of a square matrix."""
    rows = _to_fractions(matrix, square=True)
    trace = sum(row[i] for i, row in enumerate(rows))
    return float(round(trace, DECIMALS))


def frobenius_norm(matrix: Matrix) -> float:
    """The Frobenius norm of a matrix."""
    sum_of_squares = Fraction(0)
    for row in _to_fractions(matrix):
        sum_of_squares += sum(entry * entry for entry in row)
    # An integer square root gives floor(200 * norm) exactly. Adding 1 and halving rounds 100 * norm half up.
    half_hundredths = math.isqrt(math.floor(200**2 * sum_of_squares))
    hundredths = (half_hundredths + 1) // 2
    return hundredths / 100


def matrix_rank(matrix: Matrix) -> int:
    """The rank of a matrix."""
    return _eliminate(_to_fractions(matrix)).rank


def _to_fractions(matrix: Matrix, square: bool = False) -> ExactMatrix:
    """Check a matrix that the model wrote, and return its entries as the decimal fractions that they show."""
    if not matrix or not matrix[0] or any(len(row) != len(matrix[0]) for row in matrix):
        raise ValueError("the matrix must be a list of rows of one length")
    height = len(matrix)
    width = len(matrix[0])
    if max(height, width) > MAX_SIDE:
        raise ValueError(f"the matrix may have at most {MAX_SIDE} rows and columns")
    if square and height != width:
        raise ValueError("the matrix must be square")

    rows = []
    for row in matrix:
        if not all(entry == 0 or 1e-15 < abs(entry) < 1e15 for entry in row):
            raise ValueError("an entry must be 0, or between 1e-15 and 1e15 in size")
        rows.append([Fraction(str(entry)) for entry in row])
    return rows


def _round_entry(value: Fraction) -> float:
    rounded = round(value, DECIMALS)
    return int(rounded) if rounded.denominator == 1 else float(rounded)


def _cofactor(rows: ExactMatrix, i: int, j: int) -> Fraction:
    other_rows = rows[:i] + rows[i + 1 :]
    submatrix = [row[:j] + row[j + 1 :] for row in other_rows]
    return (-1) ** (i + j) * _eliminate(submatrix).determinant


class _Elimination(NamedTuple):
    rank: int
    determinant: Fraction  # it has a meaning only for a square matrix


def _eliminate(matrix: ExactMatrix) -> _Elimination:
    """Run Gaussian elimination. An empty matrix has rank 0 and determinant 1."""
    width = len(matrix[0]) if matrix else 0
    rows = matrix  # those that have not been a pivot yet
    rank = 0
    product = Fraction(1)
    for column in range(width):
        pivot_index = next((index for index, row in enumerate(rows) if row[column] != 0), None)
        if pivot_index is None:
            product = Fraction(0)
            continue

        pivot_row = rows[pivot_index]
        reduced_rows = []
        for row in rows[:pivot_index] + rows[pivot_index + 1 :]:
            ratio = row[column] / pivot_row[column]
            reduced_rows.append([entry - ratio * pivot for entry, pivot in zip(row, pivot_row, strict=True)])
        rows = reduced_rows
        rank += 1
        product *= pivot_row[column] * (-1) ** pivot_index  # moving the pivot row to the top takes that many swaps
    return _Elimination(rank, product)
