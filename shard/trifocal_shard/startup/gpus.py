"""Finds the GPUs that torch can use, or the reason why it can use none.

The launcher must not import torch, so it runs this module, which prints what it finds as JSON.
"""

import ctypes
import json
import warnings
from typing import NamedTuple

import torch

_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_CUDA_ERROR_NO_DEVICE = 100
_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"


class Gpus(NamedTuple):
    usable: int
    problem: str = ""  # why there are none, and what to do


class Driver(NamedTuple):
    """What NVIDIA's driver says of itself, whatever torch makes of it."""

    version: str  # such as "550.54.15", or empty if it is not known
    cuda: tuple[int, int]  # the newest that it supports
    has_gpus: bool


def find_gpus() -> Gpus:
    with warnings.catch_warnings(record=True) as caught:  # which is how torch reports that CUDA does not start
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        torch_says = " ".join(str(caught[-1].message).split()) if caught else ""
        return Gpus(0, _why_unavailable(read_driver(), torch_says))
    problem = _why_no_kernels()
    return Gpus(0, problem) if problem else Gpus(torch.cuda.device_count())


def read_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    cuda = ctypes.c_int()  # 12040 for 12.4
    library.cuDriverGetVersion(ctypes.byref(cuda))
    has_gpus = library.cuInit(0) != _CUDA_ERROR_NO_DEVICE
    return Driver(_driver_version(), (cuda.value // 1000, cuda.value % 1000 // 10), has_gpus)


def _driver_version() -> str:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ""
    version = ctypes.create_string_buffer(80)
    if library.nvmlInit_v2() == 0:
        library.nvmlSystemGetDriverVersion(version, len(version))
        library.nvmlShutdown()
    return version.value.decode()


def _why_unavailable(driver: Driver | None, torch_says: str) -> str:
    if driver is None:
        return "there is no NVIDIA driver (libcuda.so.1); install one, or give the container a GPU"
    if not driver.has_gpus:
        return "the NVIDIA driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    the_driver = f"the NVIDIA driver {driver.version}".rstrip()
    major, minor = driver.cuda
    install = f"install a torch that is built for CUDA {major} ({_TORCH_BUILDS})"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; {the_driver} has CUDA {major}.{minor}, so {install}"
    needed = int(torch.version.cuda.partition(".")[0])
    if major < needed:  # within a major version, an older driver will do
        newer = f"to {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else f"to one for CUDA {needed}"
        return (
            f"{the_driver} is too old: it supports CUDA up to {major}.{minor}, and torch {torch.__version__} is built "
            f"for CUDA {torch.version.cuda}; update the driver {newer}, or {install}"
        )
    return f"torch {torch.__version__} cannot start CUDA with {the_driver}: {torch_says or 'it finds no GPU'}"


def _why_no_kernels() -> str:
    """Return which GPU is older than any that this torch was compiled for, or an empty string."""
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]  # such as sm_90a
    oldest = min((int("".join(filter(str.isdigit, name))) for name in names), default=0)
    major, minor = torch.cuda.get_device_capability(0)
    if 10 * major + minor >= oldest:
        return ""
    return (
        f"torch {torch.__version__} has kernels for sm_{oldest} and later, and the {torch.cuda.get_device_name(0)} is "
        f"sm_{major}{minor}; install a torch that is built for an older CUDA ({_TORCH_BUILDS})"
    )


if __name__ == "__main__":
    print(json.dumps(find_gpus()))
