"""Pins the checked-out version as a release: python -m tests.release.record NAME"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from tests.release.batch_output import resume, resumption_facts, write_killed_run
from tests.release.facts import write_facts
from tests.release.surface import RELEASES, SURFACE, describe
from tests.support.servers import serving
from tests.support.twins import write_qwen2_vl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="The release's tag or commit.")
    release = RELEASES / parser.parse_args().name
    if release.exists():
        parser.error(f"{release} exists, and what a release offered does not change")
    release.mkdir()

    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as scratch:
        write_qwen2_vl(Path(model))
        with serving(model, "--dtype=float32") as server:
            facts = asyncio.run(describe(model, server))
        write_killed_run(model, Path(scratch), release)
        facts.update(resumption_facts(release, *resume(model, Path(scratch), release)))
    write_facts(release / SURFACE, facts)
    print(f"Pinned {len(facts)} facts in {release}")


if __name__ == "__main__":
    main()
