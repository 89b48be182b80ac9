"""Joins the metrics of several replicas into one scrape, in which each series has its replica's name as a label."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import Metric, generate_latest

from trifocal_router.errors import UnavailableError

REPORT_SECONDS = 1.0  # between two reports of a replica
_SILENT_SECONDS = 5.0  # after which a replica is taken to be gone


class _Report(NamedTuple):
    arrival: float
    families: list[Metric]


class ReplicaMetrics:
    """Holds each replica's last report. Replicas send them unasked, since a full one takes no calls."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}
        self._changed = asyncio.Event()

    def add(self, replica: str, families: list[Metric]) -> None:
        now = time.monotonic()
        self._reports = self._since(now - _SILENT_SECONDS) | {replica: _Report(now, families)}
        self._changed.set()

    async def scrape(self) -> bytes:
        """Wait for each replica's next report, and return them all in Prometheus's text format."""
        started = time.monotonic()
        expected = self._since(started - _SILENT_SECONDS).keys()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SILENT_SECONDS):
                while not self._since(started) or expected - self._since(started).keys():
                    self._changed.clear()
                    await self._changed.wait()
        reports = self._since(started)
        if not reports:
            raise UnavailableError("no replica has reported its metrics")
        return await asyncio.to_thread(generate_latest, _Joined(reports))

    def _since(self, moment: float) -> dict[str, _Report]:
        return {replica: report for replica, report in self._reports.items() if report.arrival >= moment}


class _Joined:
    """A collector of the series in several reports."""

    def __init__(self, reports: Mapping[str, _Report]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for replica, report in sorted(self._reports.items()):
            for family in report.families:
                whole = joined.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    whole.add_sample(sample.name, {"replica": replica, **sample.labels}, sample.value)
        return joined.values()
