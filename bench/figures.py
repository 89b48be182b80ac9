"""How figures are taken and printed."""

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any, TypeVar

Item = TypeVar("Item")


class TokenClock:
    """A streamer for transformers' `generate`, which notes when each new token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # `generate` hands over the prompt first


def seconds(work: Callable[..., object], *args: Any, **keywords: Any) -> float:
    """Return how long a call takes."""
    started = time.perf_counter()
    work(*args, **keywords)
    return time.perf_counter() - started


def decode_rate(arrivals: Sequence[float], tokens: int) -> float:
    """Return the tokens a second after the first, from the times at which an answer's parts arrived."""
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


def rotated(items: Iterable[Item], turn: int) -> list[Item]:
    """Return the items in their order for a turn, such that each goes first as often as the others."""
    listed = list(items)
    first = turn % len(listed)
    return listed[first:] + listed[:first]


def report(name: str, values: Sequence[float], unit: str = "") -> None:
    """Print the median of the rounds' values, and their spread."""
    print(f"{name:<66}{median(values):>8.3g} {unit:<9}({min(values):.3g} to {max(values):.3g})", flush=True)


def report_ratio(name: str, numerators: Sequence[float], denominators: Sequence[float]) -> None:
    """Print a ratio that is taken round by round, because the machine's speed drifts."""
    report(name, [above / below for above, below in zip(numerators, denominators, strict=True)], "x")
