import argparse
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from trifocal.cli.main import build_parser

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_file_of_every_package(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    packages = [ROOT / "trifocal", *ROOT.glob("*/trifocal_*")]
    files = {str(file.relative_to(package.parent)) for package in packages for file in package.rglob("*.*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info" not in name}
    assert shipped == {name for name in files if not name.endswith(".pyc")}
    assert len(packages) == 7


def test_the_manual_lists_the_flags_that_there_are():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = {
        action.option_strings[-1]
        for parser in commands.choices.values()
        for action in parser._actions
        if action.option_strings
    }
    rows = re.findall(
        r"^\| `(--[a-z-]+)", "".join(page.read_text() for page in (ROOT / "docs").glob("*.md")), re.MULTILINE
    )
    assert set(rows) == flags - {"--help"}
