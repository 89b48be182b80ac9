"""`make gpu-test` needs no network. The usual tests run the same checks on the CPU, so that they cannot rot.

The files and their tests stand in the order of how much they tell, which is the order in which they run.
"""

import pytest
import torch


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.exit("torch finds no GPU", returncode=1)
    return name
