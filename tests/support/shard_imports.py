"""What `forked_shards` has done once. Nothing here may start a thread."""

from importlib import import_module

for name in "trifocal_shard.server.service", "trifocal_kernels.cpu.backend", "torch.distributed":
    import_module(name)
import_module("numba.core.registry").cpu_target.target_context.refresh()
