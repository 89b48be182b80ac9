"""A Prometheus histogram for what happens with every token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString


class QuickHistogram(Collector):
    """Has the series of the library's `Histogram`, which takes two locks and tries every bucket in turn.

    Only the event loop may observe. Any thread may collect.
    """

    def __init__(self, name: str, text: str, bounds: Sequence[float], registry: CollectorRegistry) -> None:
        self._name = name
        self._text = text
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        registry.register(self)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        totals = accumulate(self._counts.copy())
        buckets = [(floatToGoString(bound), total) for bound, total in zip(self._bounds, totals, strict=True)]
        yield HistogramMetricFamily(self._name, self._text, buckets, self._sum)
