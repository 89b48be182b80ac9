"""Describes what this version offers. Recording a release and checking against one both start here."""

from pathlib import Path

from tests.release.commands import command_facts
from tests.release.http_api import guarded_facts, server_facts
from tests.release.python_api import python_facts

RELEASES = Path(__file__).parent  # with a folder for each
SURFACE = "surface.toml"


async def describe(model, server):
    """Return the facts of this version, given the Qwen2-VL twin and a server of it."""
    return {*server_facts(server.http), *await guarded_facts(model), *command_facts(model), *python_facts()}
