"""Derives the coefficients of the JIT's maths and writes src/math/tables.rs.

usage: python jit/tools/fit.py    (needs mpmath and rustfmt)
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mpmath import mp  # type: ignore[import-untyped]

mp.dps = 70
Number = Any  # mpmath has no types
Function = Callable[[Number], Number]
Point = tuple[Number, Number, Number]  # argument, target, weight

GRID = 400
REFITS = 4
PRECISIONS = {"single": 24, "double": 53}
LN2 = mp.log(2)
GELU_STEP = mp.nint(2 * LN2 * 2**14) / 2**14


@dataclass(frozen=True)
class Fit:
    """A polynomial that minimises the largest `weight * |polynomial - target|`."""

    name: str
    about: str
    target: Function
    weight: Function
    # The interval and the degree, for each precision that uses the table.
    single: tuple[float, float, int]
    double: tuple[float, float, int] | None


def rounded(value: Number, bits: int) -> Number:
    with mp.workprec(bits):
        return +value


def evaluate(coefficients: list[Number], x: Number) -> Number:
    return mp.polyval(coefficients[::-1], x)


def worst(coefficients: list[Number], points: list[Point]) -> Number:
    return max(abs(weight * (evaluate(coefficients, x) - y)) for x, y, weight in points)


def alternation(error: list[Number], count: int) -> list[int]:
    """Where the error peaks with alternating signs: at most `count` places, the highest kept."""
    peaks = [0]
    for index, value in enumerate(error):
        if (value > 0) != (error[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(value) > abs(error[peaks[-1]]):
            peaks[-1] = index
    while len(peaks) > count:
        peaks.pop(0 if abs(error[peaks[0]]) < abs(error[peaks[-1]]) else -1)
    return peaks


def remez(points: list[Point], degree: int, poles: int = 0) -> tuple[list[Number], list[Number]]:
    """Remez's exchange on a grid: a numerator, and a denominator that starts with 1."""
    count = degree + poles + 2
    nodes = [int((k + 0.4) * len(points) / count) for k in range(count)]
    below = [1]
    for _ in range(30):
        chosen = [points[node] for node in nodes]
        # The equations are linear once the error is multiplied by the previous denominator.
        for _ in range(8 if poles else 1):
            rows = [
                [x**power for power in range(degree + 1)]
                + [-y * x**power for power in range(1, poles + 1)]
                + [(-1) ** k * evaluate(below, x) / weight]
                for k, (x, y, weight) in enumerate(chosen)
            ]
            solution = list(mp.lu_solve(rows, [y for _, y, _ in chosen]))
            above, below = solution[: degree + 1], [1, *solution[degree + 1 : -1]]
        error = [weight * (evaluate(above, x) / evaluate(below, x) - y) for x, y, weight in points]
        peaks = alternation(error, count)
        if peaks == nodes or len(peaks) < count:
            break
        nodes = peaks
    return above, below


def grid(low: float, high: float) -> list[Number]:
    """Dense near the ends, as the peaks of the error are."""
    return [low + (high - low) * (1 - mp.cospi((k + 0.5) / GRID)) / 2 for k in range(GRID)]


def polynomial(fit: Fit, shape: tuple[float, float, int], bits: int) -> tuple[list[Number], Number]:
    """Rounds the leading coefficients one by one, and lets the others make up for each."""
    low, high, degree = shape
    points = rest = [(x, fit.target(x), abs(fit.weight(x))) for x in grid(low, high)]
    fixed: list[Number] = []
    candidates = []
    for done in range(min(REFITS, degree) + 1):
        free = [rounded(value, bits) for value in remez(rest, degree - done)[0]]
        candidates.append(fixed + free)
        fixed.append(free[0])
        rest = [(x, (y - free[0]) / x, weight * abs(x)) for x, y, weight in rest]
    best = min(candidates, key=lambda candidate: worst(candidate, points))
    return best, worst(best, points)


def odd_series(name: str, f: Function, single: int, double: int, high: float) -> Fit:
    return Fit(
        name.upper(),
        f"`{name}(x) = x + x^3 P(x^2)`",
        lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / f(mp.sqrt(z)),
        (0, high, single),
        (0, high, double),
    )


def exponential(name: str, weight: Function, single: int, double: int, high: float) -> Fit:
    return Fit(
        name,
        "`exp(x) = 1 + x + x^2 P(x)`",
        lambda x: (mp.expm1(x) - x) / x**2,
        weight,
        (-high, high, single),
        (-high, high, double),
    )


def scaled_erfc(t: Number) -> Number:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def gelu_ratio(x: Number) -> Number:
    return 2**8 * mp.ncdf(-x) * 2 ** (x * x / GELU_STEP)


def gelu_emphasis(x: Number) -> Number:
    """Near zero the error shows in positive results too."""
    return 1 + 2 * mp.exp(-2 * x)


@cache
def gelu_denominator() -> list[Number]:
    """Rounded before the numerator is fitted, which so makes up for the rounding."""
    points = [(x, gelu_ratio(x), gelu_emphasis(x) / gelu_ratio(x)) for x in grid(0, 14.5)]
    return [rounded(value, 24) for value in remez(points, 4, poles=4)[1]]


def gelu_numerator(x: Number) -> Number:
    return gelu_ratio(x) * evaluate(gelu_denominator(), x)


FITS = [
    exponential("EXP", lambda x: x**2 / mp.exp(x), 5, 11, 0.6932),
    exponential("EXPM1", lambda x: x**2 / mp.expm1(x), 4, 10, 0.3467),
    Fit(
        "EXP2",
        "`2^x = 1 + x P(x)`",
        lambda x: mp.expm1(x * LN2) / x,
        lambda x: x / 2**x,
        (-0.5, 0.5, 4),
        (-0.5, 0.5, 10),
    ),
    Fit(
        "LOG",
        "`log(1 + x) = x + x^2 P(x)`",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.2929, 0.4143, 7),
        (-0.2929, 0.4143, 19),
    ),
    Fit(
        "ATANH",
        "`atanh(x) = x + x^3 / 3 + x^5 P(x^2)`",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        (0, 0.02944, 2),
        (0, 0.02944, 7),
    ),
    odd_series("sin", mp.sin, 2, 5, 0.63),
    Fit(
        "COS",
        "`cos(x) = 1 + x^2 P(x^2)`",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0, 0.63, 3),
        (0, 0.63, 6),
    ),
    odd_series("asin", mp.asin, 4, 11, 0.25),
    odd_series("atan", mp.atan, 8, 19, 1),
    Fit(
        "ERF_NEAR",
        "`erf(x) = x + x P(x^2)`",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1, 6),
        (0, 1, 11),
    ),
    Fit(
        "ERF_FAR",
        "`erf(1 + x) = 1 - 2^P(x)`",
        lambda x: mp.log(mp.erfc(1 + x), 2),
        lambda x: mp.erfc(1 + x) * LN2,
        (0, 3, 6),
        (0, 5, 17),
    ),
    Fit(
        "ERFC",
        "`erfc(y) = exp(-y^2) (1 + P(x)) / (1 + 2 y)` with `x = (y - 3) / (y + 3)`",
        scaled_erfc,
        lambda t: 1 / (1 + scaled_erfc(t)),
        (-1, 0.56, 9),
        (-1, 0.81, 22),
    ),
    Fit(
        "GELU_POWER",
        "`2^(32 - x / GELU_STEP) = 2^32 + x P(x)`",
        lambda x: (2 ** (32 - x / GELU_STEP) - 2**32) / x,
        lambda x: x / 2 ** (32 - x / GELU_STEP),
        (-0.6932, 0.6932, 4),
        None,
    ),
    Fit(
        "GELU_NUMERATOR",
        "`2^8 Φ(-x) = 2^(-x^2 / GELU_STEP) P(x) / GELU_DENOMINATOR(x)`",
        gelu_numerator,
        lambda x: gelu_emphasis(x) / gelu_numerator(x),
        (0, 14.5, 4),
        None,
    ),
]


def parts(value: Number, count: int, bits: int) -> list[Number]:
    """Floats whose sum is `value`, largest first."""
    found: list[Number] = []
    for _ in range(count):
        found.append(rounded(value - sum(found), bits))
    return found


def digits_of_two_over_pi(bits: int) -> list[Number]:
    """Digits in base 2^bits: those that the largest float skips, and five more."""
    largest_exponent = {24: 128, 53: 1024}[bits] - bits
    count = (largest_exponent - 2) // bits + 5
    with mp.workprec(bits * (count + 2)):
        whole = int(mp.ldexp(2 / mp.pi, bits * count))
    return [(whole >> (bits * place)) % 2**bits for place in reversed(range(count))]


CONSTANTS: list[tuple[str, str, Callable[[int], list[Number]]]] = [
    ("LN_2", "`log(2)` as a sum.", lambda bits: parts(LN2, 2, bits)),
    ("HALF_PI", "`pi / 2` as a sum.", lambda bits: parts(mp.pi / 2, 3, bits)),
    ("THIRD", "`1 / 3` as a sum.", lambda bits: parts(mp.mpf(1) / 3, 2, bits)),
    (
        "TWO_OVER_PI",
        "The digits of `2 / pi`, each as wide as a significand.",
        digits_of_two_over_pi,
    ),
]


def literal(value: Number, precision: str) -> str:
    """Nine digits name an f32."""
    return repr(float(f"{float(value):.9g}") if precision == "single" else float(value))


def table(name: str, notes: list[str], columns: dict[str, list[Number]]) -> str:
    fields = (
        f"{precision}: &[{', '.join(literal(v, precision) for v in columns.get(precision, []))}]"
        for precision in PRECISIONS
    )
    comment = "".join(f"/// {note}\n" for note in notes)
    return f"{comment}pub(super) const {name}: Table = Table {{ {', '.join(fields)} }};\n"


def fitted_table(fit: Fit) -> str:
    notes, columns = [f"{fit.about}."], {}
    for (precision, bits), shape in zip(PRECISIONS.items(), (fit.single, fit.double), strict=True):
        if shape:
            columns[precision], error = polynomial(fit, shape, bits)
            size = f"{float(error * 2**bits):.2g} / 2^{bits}"
            notes.append(f"In {precision} precision, on [{shape[0]}, {shape[1]}], error {size}.")
    return table(fit.name, notes, columns)


def main() -> None:
    sections = [
        "//! Written by `tools/fit.py`; do not edit. Polynomials start with their constant term.\n",
        "#![allow(clippy::approx_constant)]\n",
        "use super::arithmetic::Table;\n",
    ]
    for name, about, values in CONSTANTS:
        sections.append(table(name, [about], {p: values(bits) for p, bits in PRECISIONS.items()}))
    sections += map(fitted_table, FITS)
    for name, about, single in [
        ("GELU_DENOMINATOR", "Goes with [`GELU_NUMERATOR`].", gelu_denominator()),
        ("GELU_STEP", "`log(4)`, cut short so that its multiples are exact.", [GELU_STEP]),
    ]:
        sections.append(table(name, [about], {"single": single}))
    path = Path(__file__).resolve().parent.parent / "src/math/tables.rs"
    path.write_text("\n".join(sections))
    subprocess.run(["rustfmt", "--edition", "2024", path], check=True)


if __name__ == "__main__":
    main()
