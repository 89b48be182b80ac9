"""What pyproject.toml says of our dependencies is true: it names them all, and their lowest versions work together."""

import ast
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = dict(PYPROJECT["project"]["optional-dependencies"])
DEV_TOOLS = EXTRAS.pop("dev")
DEPENDENCIES = [
    Requirement(line) for lines in [PYPROJECT["project"]["dependencies"], *EXTRAS.values()] for line in lines
]

TESTS_AT_THE_FLOORS = [
    "tests/router",
    "tests/models/test_hub.py",
    "tests/operations/test_otel_variables.py",
    "tests/trifocal/test_idle_connections.py",
]
TIMEOUT = 20 * 60  # floors that conflict can keep pip trying old versions for hours


def floor_of(requirement):
    floors = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
    assert floors, f"{requirement} has no floor"
    return max(floors)


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.slow
def test_every_package_that_we_import_is_declared():
    folders = [ROOT / package for package in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    imported = {name for folder in folders for file in folder.rglob("*.py") for name in imported_packages(file)}
    imported -= {folder.name for folder in folders} | sys.stdlib_module_names
    declared = {canonicalize_name(requirement.name) for requirement in DEPENDENCIES}
    providers = metadata.packages_distributions()
    undeclared = {name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))}
    assert "torch" in imported and not undeclared


def layered_environment(folder):
    """Make an environment that sees this one's packages behind its own, so that pip installs only what differs."""
    venv.create(folder, symlinks=True)
    own_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (own_packages / "behind.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    return folder / "bin" / "python"


@pytest.mark.slow
def test_the_routers_tests_pass_with_every_dependency_at_its_floor(tmp_path):
    # Without this run's variables, or its fork server would start the servers, on this environment's packages.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
    variables.pop("TRIFOCAL_TEST_FORK_SERVER", None)
    # Two versions of Numba would overwrite each other's compiled kernels.
    variables["NUMBA_CACHE_DIR"] = str(
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trifocal/floors")
    )
    python = layered_environment(tmp_path / "floors")

    def run(*arguments):
        command = [python, *arguments]
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=TIMEOUT)
        assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
        return result.stdout

    needed = [each for each in DEPENDENCIES if not each.marker or each.marker.evaluate()]
    floors = {each.name: floor_of(each) for each in needed}
    pins = tmp_path / "pins.txt"  # as constraints, which also bind a package that another asks for with an extra
    pins.write_text("".join(f"{name}=={floor}\n" for name, floor in floors.items()))
    install = ["install", "--no-compile", "--only-binary=:all:", f"--constraint={pins}", *map(str, needed), *DEV_TOOLS]
    run("-m", "pip", *install)

    source = "import sys; from importlib import metadata; print(*map(metadata.version, sys.argv[1:]))"
    in_use = [Version(Version(text).public) for text in run("-c", source, *floors).split()]
    assert dict(zip(floors, in_use, strict=True)) == floors

    # pytest would also load the plugins of the versions that are behind the floors.
    plugins = ["--disable-plugin-autoload", "-p", "asyncio", "-p", "no:cacheprovider"]
    print(run("-m", "pytest", *plugins, "-m", "not slow", "--tb=short", "--show-capture=no", *TESTS_AT_THE_FLOORS))
