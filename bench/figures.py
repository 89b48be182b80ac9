"""How figures are taken and printed."""

import time
from statistics import median


def seconds(work, *args, **keywords):
    started = time.perf_counter()
    work(*args, **keywords)
    return time.perf_counter() - started


def report(name, values, unit=""):
    print(f"{name:<66}{median(values):>8.3g} {unit:<9}({min(values):.3g} to {max(values):.3g})", flush=True)


def report_ratio(name, numerators, denominators):
    """Round by round, because the machine's speed drifts."""
    report(name, [a / b for a, b in zip(numerators, denominators, strict=True)], "x")
