"""Compiles a noted launch for a card, and reads what the result needs of it."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend


class Cubin(NamedTuple):
    shared_bytes: int
    registers: int  # of each thread
    spilled_bytes: int  # of each thread: its stack frame
    uses_tensor_cores: bool
    prefetches: bool  # loads go to shared memory asynchronously, ahead of their use
    stores_in_its_loop: bool  # to shared memory, as when unpacked weights do not stay in registers


def compile_launch(launch, capability):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    signature = {}
    constants = {}
    attributes = {}
    for index, (name, (kind, detail)) in enumerate(zip(launch.kernel.arg_names, launch.specialization, strict=True)):
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = detail
        elif detail:
            attributes[index,] = backend.parse_attr(detail)
    compiled = triton.compile(ASTSource(launch.kernel, signature, constants, attributes), target, dict(launch.options))

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = compiled.asm["ptx"]
    loop = ptx.partition("cp.async.wait_group")[2].rpartition("mma")[0]
    return Cubin(
        shared_bytes=compiled.metadata.shared,
        registers=int(registers),
        spilled_bytes=int(stack),
        uses_tensor_cores="mma.sync" in ptx or "wgmma.mma_async" in ptx or "tcgen05.mma" in ptx,
        prefetches="cp.async" in ptx,
        stores_in_its_loop="st.shared" in loop or "stmatrix" in loop,
    )
