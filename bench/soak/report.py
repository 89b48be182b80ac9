"""Whether a soak did harm."""

from pathlib import Path
from statistics import median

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
    calm_shards_mib = [sample.shards_mib for sample in soak.samples if sample.seconds > soak.last_recovery]
    calm_seconds = max(0, soak.seconds - soak.last_recovery)
    checks = [
        _check("Requests", verdicts.total()),
        _check("  answered exactly as in the undisturbed run", verdicts["answered"], verdicts["answered"] > 0),
        _check("  bad, and refused as in that run", verdicts["refused"]),
        _check("  left by their clients", verdicts["disconnected"]),
        _check("  answered wrongly", verdicts["wrong"], not verdicts["wrong"]),
        _check("  lost", verdicts["lost"], not verdicts["lost"]),
        _check("Kills", f"{kills['SIGKILL']} by SIGKILL, {kills['SIGSTOP']} by SIGSTOP", kills.total() > 0),
        _check("Restarts (one for each kill)", restarts, restarts == kills.total()),
        _check("Preemptions (there must be some)", preemptions, preemptions > 0),
        _check_level("Router's memory", [sample.router_mib for sample in soak.samples]),
        _check_level(f"Shards' memory in the {calm_seconds:.0f} s after the last recovery", calm_shards_mib),
        _check("Pages in use at the end", pages, not pages),
        _check("Requests in the router at the end", unfinished, not unfinished),
        _check("Tracebacks in the log", tracebacks, not tracebacks),
    ]
    return all(checks)


def _check(name: str, value: object, has_passed: bool = True) -> bool:
    print(f"{name:<52}{value}{'' if has_passed else '   <- FAILED'}")
    return has_passed


def _check_level(name: str, sizes_mib: list[float]) -> bool:
    """Compare the last third of the sizes with the second. The first is left for caches and allocators to fill."""
    third = len(sizes_mib) // 3
    if not third:
        return _check(name, "too few samples: run for longer", False)
    before = median(sizes_mib[third:-third])
    after = median(sizes_mib[-third:])
    is_level = after <= before * (1 + MOST_GROWTH)
    return _check(name, f"{before:.1f} then {after:.1f} MiB: {'level' if is_level else 'growing'}", is_level)
