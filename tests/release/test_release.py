"""Everything that a release offered is still there. `python -m tests.release.record NAME` pins another release."""

import json

import pytest

from tests.release.batch_output import INPUT, resume, resumption_facts, whole_lines
from tests.release.facts import read_facts
from tests.release.surface import RELEASES, SURFACE, describe

TOPICS = ["routes", "requests", "replies", "metrics", "installation", "flags", "variables", "python"]

# Defaults that were raised on purpose, so that less is refused: the pinned value, and the one that stands for it now.
WIDENED = {
    ("max-concurrent-requests", "default 128"): "default None",
    ("image-cache-mb", "default 128"): "default None",
    # TGI's launcher took this and ignored it.
    ("speculate", "default None"): "default 32",
    ("speculate", "text"): "int",
}

each_release = pytest.mark.parametrize(
    "release", sorted(file.parent for file in RELEASES.glob(f"*/{SURFACE}")), ids=lambda folder: folder.name
)


def widened(fact):
    value = WIDENED.get((fact.name.removeprefix("--").replace("_", "-"), fact.value), fact.value)
    return fact._replace(value=value)


def assert_nothing_is_gone(release, topic, offered):
    pinned = {fact for fact in read_facts(release / SURFACE) if fact.topic == topic}
    assert pinned, f"{release.name} pins no {topic}"
    if gone := sorted(fact for fact in pinned - offered if widened(fact) not in offered):
        pytest.fail("\n".join([f"{release.name} offered these, and they are gone:", *map(str, gone)]), pytrace=False)


@pytest.fixture(scope="module")
async def offered(qwen, server):
    return await describe(qwen, server)


@each_release
@pytest.mark.parametrize("topic", TOPICS)
def test_nothing_is_gone(release, topic, offered):
    assert_nothing_is_gone(release, topic, offered)


@each_release
def test_its_batch_output_resumes(release, qwen, tmp_path):
    process, output = resume(qwen, tmp_path, release)
    assert output.startswith(whole_lines(release)), process.stderr
    ids = [json.loads(line)["id"] for line in output.splitlines()]
    assert len(ids) == len(set(ids)) == len((release / INPUT).read_text().splitlines()), process.stderr
    assert_nothing_is_gone(release, "batch", set(resumption_facts(release, process, output)))
