"""Whether a soak did harm."""

from pathlib import Path
from statistics import median

from bench.soak.costly_client import Outcome, summary
from bench.soak.run import Soak

MOST_GROWTH = 0.05  # of resident memory, which then still counts as level


def report(soak: Soak, log: Path) -> bool:
    """Print each check of a soak that has ended, and return whether all passed."""
    server = soak.server
    verdicts = soak.verdicts
    kills = soak.kills
    restarts = int(server.metric("trifocal_shard_restarts_total"))
    preemptions = int(server.metric("trifocal_preemptions_total"))
    pages = server.pages_in_use()
    unfinished = int(server.metric("tgi_queue_size") + server.metric("tgi_batch_current_size"))
    tracebacks = log.read_text().count("Traceback (most recent call last)")
    # A shard that has not yet met every costly case would seem to grow.
    calm_start = max(soak.seconds / 2, soak.last_recovery)
    rests = [rest for rest in soak.rests if rest.round_start >= calm_start]
    checks = [
        _check("Requests", verdicts.total()),
        _check("  answered exactly as in the undisturbed run", verdicts["answered"], verdicts["answered"] > 0),
        _check("  bad, and refused as in that run", verdicts["refused"]),
        _check("  left by their clients", verdicts["disconnected"]),
        _check("  answered wrongly", verdicts["wrong"], not verdicts["wrong"]),
        _check("  lost", verdicts["lost"], not verdicts["lost"]),
        _check("  the longest, outages included", f"{soak.longest_request:.0f} s"),
        _check("Costly requests", sum(map(len, soak.costly_outcomes.values()))),
        *(_check_costly(name, soak.costly_outcomes[name]) for name in soak.costly_requests),
        _check("Kills", f"{kills['SIGKILL']} by SIGKILL, {kills['SIGSTOP']} by SIGSTOP", kills.total() > 0),
        _check("Restarts (one for each kill)", restarts, restarts == kills.total()),
        _check("Preemptions (there must be some)", preemptions, preemptions > 0),
        _check("Rounds of costly cases in the calm second half", len(rests)),
        _check_level("  router's and workers' memory after each", [rest.router_mib for rest in rests]),
        _check_level("  shards' memory after each", [rest.shards_mib for rest in rests]),
        _check("Pages in use at the end", pages, not pages),
        _check("Requests in the router at the end", unfinished, not unfinished),
        _check("Tracebacks in the log", tracebacks, not tracebacks),
    ]
    return all(checks)


def _check(name: str, value: object, has_passed: bool = True) -> bool:
    print(f"{name:<52}{value}{'' if has_passed else '   <- FAILED'}")
    return has_passed


def _check_costly(name: str, outcomes: list[Outcome]) -> bool:
    has_passed = bool(outcomes) and not any(outcome.is_server_error for outcome in outcomes)
    return _check(f"  {name}", summary(outcomes) or "never sent: run for longer", has_passed)


def _check_level(name: str, sizes_mib: list[float]) -> bool:
    """Compare the later half of the sizes with the earlier. Each was read at rest, so no passing peak is among them."""
    half = len(sizes_mib) // 2
    if not half:
        return _check(name, "too few rounds: run for longer", False)
    before = median(sizes_mib[:half])
    after = median(sizes_mib[-half:])
    is_level = after <= before * (1 + MOST_GROWTH)
    return _check(name, f"{before:.1f} then {after:.1f} MiB: {'level' if is_level else 'growing'}", is_level)
