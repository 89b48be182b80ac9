import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_has_every_file_of_every_package(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    packages = [ROOT / "trifocal", *ROOT.glob("*/trifocal_*")]
    files = {str(file.relative_to(package.parent)) for package in packages for file in package.rglob("*.*")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info" not in name}
    assert shipped == {name for name in files if not name.endswith(".pyc")}
    assert len(packages) == 7
