"""A shard's slow imports, which are the largest part of its start."""

from contextlib import suppress
from importlib import import_module

from trifocal_telemetry.heap import lasting_objects


def import_libraries(device: str) -> None:
    """Import what a shard on this kind of device needs before its warm-up. A second call takes no time."""
    with lasting_objects():
        import_module("trifocal_shard.startup.serving")
        if device == "cpu":
            with suppress(Exception):  # `select_kernels` will meet it again, report it, and do without
                import_module("trifocal_kernels.cpu.backend")
