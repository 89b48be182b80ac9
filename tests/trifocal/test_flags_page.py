"""docs/flags.md is generated, and the other pages link to it."""

import argparse
import re
from pathlib import Path

from trifocal.cli import flags_page, tgi_launcher
from trifocal.cli.commands import build_parser
from trifocal.cli.vllm_flags import IGNORED_FLAGS, REFUSED_FLAGS
from trifocal_router.options import flag

DOCS = Path(__file__).parents[2] / "docs"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_page_is_current():
    assert (DOCS / "flags.md").read_text() == flags_page.render(), "docs/flags.md is stale: run `make docs`"


def test_the_page_lists_the_flags_that_the_parsers_take():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    parsers = [*commands.choices.values(), tgi_launcher.build_parser()]
    taken = {name for parser in parsers for name in parser._option_string_actions}
    first_cells = re.findall(r"^\| (.*?) \|", flags_page.render(), re.MULTILINE)
    listed = set(re.findall(r"`(-[\w-]+)`", " ".join(first_cells)))
    unlisted = {flag(f"no_{each.name}") for each in [*IGNORED_FLAGS, *REFUSED_FLAGS]}
    assert listed == taken - unlisted - {"-h", "--help", "-V", "--version"}


def test_the_links_to_the_page_and_from_it_lead_to_headings():
    links = re.findall(r"\((\w+\.md)#([\w-]+)\)", flags_page.render())
    for page in DOCS.glob("*.md"):
        links += re.findall(r"\((flags\.md)#([\w-]+)\)", page.read_text())
    assert links
    assert [f"{page}#{anchor}" for page, anchor in links if anchor not in anchors(DOCS / page)] == []
