import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import twins
from tests.support.servers import serving
from trifocal.options import CPU_MODEL
from trifocal_models.hub import find_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore = [] if sys.platform == "linux" else ["kernels/test_triton.py"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where the tests in tests/gpu run")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return twins.write_qwen2_vl(tmp_path_factory.mktemp("qwen2-vl"))


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return twins.write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def smolvlm_as_published():
    return find_checkpoint(CPU_MODEL).folder


@pytest.fixture(scope="session")
def smolvlm(smolvlm_as_published, tmp_path_factory):
    """The real model, set to one tile an image, since each tile takes a second or more."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in smolvlm_as_published.iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(config | {"size": {"longest_edge": 512}}))
    return folder


@pytest.fixture(scope="session")
def real_metadata(tmp_path_factory):
    """Assembles a published checkpoint, less its weights. See docs/development.md."""
    if not (root := os.environ.get("TRIFOCAL_TEST_CHECKPOINTS")):
        pytest.skip("TRIFOCAL_TEST_CHECKPOINTS is not set")

    def assemble(name):
        folder = tmp_path_factory.mktemp(name)
        for file in [*Path(root, "qwen2-vocabulary").iterdir(), *Path(root, name).iterdir()]:
            shutil.copyfile(file, folder / file.name)
        return folder

    return assemble


@pytest.fixture(scope="session")
def server(qwen):
    with serving(qwen, "--dtype=float32") as running:
        yield running
