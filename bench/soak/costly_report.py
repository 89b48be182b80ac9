"""Whether a costly client did harm, as one row of a table."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from bench.soak.bystander import Exchange
from bench.soak.costly_cases import CostlyCase
from bench.soak.costly_client import Outcome, summary

MOST_SECONDS = 2
HEADING = f"{'Case':<21}{'Requests':>8}{'Median s':>10}{'Worst s':>9}{'Growth MiB':>12}{'Restarts':>10}  Costly client"


@dataclass
class Measurement:
    """What was seen during one case."""

    outcomes: list[Outcome]
    exchanges: list[Exchange]
    growth_mib: float
    restarts: int
    mishaps: list[str] = field(default_factory=list)  # each fails the case

    @property
    def seconds(self) -> list[float]:
        return [exchange.end - exchange.start for exchange in self.exchanges]


def report_case(name: str, case: CostlyCase, measured: Measurement) -> bool:
    """Print a case's row with its failures, and return whether it passed."""
    seconds = measured.seconds
    times = f"{median(seconds):10.2f}{max(seconds):9.2f}" if seconds else f"{'-':>10}{'-':>9}"
    costs = f"{measured.growth_mib:12.0f}{measured.restarts:10}"
    print(f"{name:<21}{len(seconds):8}{times}{costs}  {summary(measured.outcomes)}")
    # A refusal is shown, since one for a mistake in the request would make the case pass for nothing.
    errors = {outcome.label: outcome.error for outcome in measured.outcomes if outcome.error}
    for label, error in errors.items():
        print(f"    {label}: {error[:200]}")
    failures = [*measured.mishaps, *_costs_failures(case, measured)]
    if case.judges_bystander:
        failures += _bystander_failures(measured)
    if failures:
        print(f"    FAILED: {'; '.join(failures)}")
    return not failures


def _bystander_failures(measured: Measurement) -> list[str]:
    statuses = Counter(exchange.status for exchange in measured.exchanges if exchange.status != "200")
    failures = [f"the bystander got {number}x {status}" for status, number in statuses.items()]
    if max(measured.seconds, default=0) > MOST_SECONDS:
        failures.append(f"the bystander waited over {MOST_SECONDS} s")
    return failures


def _costs_failures(case: CostlyCase, measured: Measurement) -> list[str]:
    failures = []
    if measured.growth_mib >= case.most_growth_mib:
        failures.append(f"memory grew by {case.most_growth_mib} MiB or more")
    expected_restarts = 1 if case.kills_shard else 0
    if measured.restarts != expected_restarts:
        failures.append(f"restarts should be {expected_restarts}")
    if any(outcome.is_server_error for outcome in measured.outcomes):
        failures.append("the costly client got a server error")
    if case.required_status and {outcome.label for outcome in measured.outcomes} != {str(case.required_status)}:
        failures.append(f"every costly request should get {case.required_status}")
    return failures
