"""Says, of a model that does not fit in memory, how much it needs, how much there is, and what to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.startup.config import ShardConfig, StartError

SMALLER_STEPS = "lower --max-pixels, --max-video-tokens, --max-batch-prefill-tokens or --max-batch-rows"
_GIB = 1 << 30
# Only torch's own GPU allocator raises a type of its own. These are CUDA's and Triton's, cuBLAS's, and the CPU's.
_OUT_OF_MEMORY_TEXTS = "out of memory", "ALLOC_FAILED", "can't allocate memory"


class GpuMemory(NamedTuple):
    """A GPU's memory at one moment, in bytes."""

    total: int
    free: int
    own: int  # what this process's allocator holds

    @classmethod
    def now(cls) -> "GpuMemory":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return cls(total, free, own=torch.cuda.memory_reserved())

    def left_within(self, fraction: float, is_per_instance: bool) -> int:
        """Return how much more this process may take, if its own use, or everybody's, is to stay within a share."""
        used = self.own if is_per_instance else self.total - self.free
        withheld = int(self.total * (1 - fraction))
        return min(self.total - withheld - used, self.free)


@dataclass(frozen=True)
class Fit:
    """One rank's weights, and the settings that decide whether they and the rest fit on its device."""

    config: ShardConfig
    call: pb.WarmupCall
    dtype: torch.dtype
    weight_bytes: int  # with the adapters'

    def left(self, memory: GpuMemory) -> int:
        return memory.left_within(self.call.cuda_memory_fraction, self.call.fraction_is_per_instance)

    def check_weights(self) -> None:
        """Refuse weights that are too large for a GPU, before minutes are spent on reading them."""
        if self.config.device == "cuda":
            memory = GpuMemory.now()
            if self.weight_bytes > self.left(memory):
                raise self.refusal(f"{gib(self.weight_bytes)} for its weights alone", memory, [])

    def refusal(self, need: str, memory: GpuMemory, remedies: list[str]) -> StartError:
        """Return the error for a need that is known beforehand to exceed what the GPU has left."""
        remedies = remedies + self._smaller_weights()
        others = memory.total - memory.free - memory.own
        has = f"the GPU has {gib(memory.total)}, of which it may use {gib(max(0, memory.own + self.left(memory)))}"
        if self.left(memory) < memory.free:
            remedies.append(f"raise --cuda-memory-fraction from {self.call.cuda_memory_fraction:g}")
        if others > _GIB:  # which is more than this process's own CUDA context takes
            remedies.append(f"free some of the {gib(others)} that other programs and the driver hold")
        return _error(need, has, remedies)

    @contextmanager
    def explaining_shortage(self, activity: str, *remedies: str) -> Iterator[None]:
        """Turn running out of memory inside the block into a `StartError`."""
        try:
            yield
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            # CUDA may be past answering, so only what torch knows already is asked.
            if self.config.device == "cuda":
                held = torch.cuda.memory_reserved()
                has = f"the GPU has {gib(torch.cuda.get_device_properties(self.config.local_ranks.index).total_memory)}"
            else:
                held = psutil.Process().memory_info().rss
                has = f"the host has {gib(psutil.virtual_memory().total)}"
            need = f"more than {gib(max(held, self.weight_bytes))}, with weights of {gib(self.weight_bytes)}"
            raise _error(need, f"{has} and ran out while {activity}", [*remedies, *self._smaller_weights()]) from error

    def _smaller_weights(self) -> list[str]:
        remedies = []
        ranks = self.config.ranks.count
        more_ranks = [count for count in self.config.checkpoint.rank_counts if count > ranks]
        if more_ranks and self.config.device == "cuda":
            remedies.append(f"split it over more GPUs with --num-shard {min(more_ranks)} or more")
        if not self.config.checkpoint.quantization_config and self.call.quantize != "int4":
            remedies.append("use --quantize int4" if self.call.quantize else "use --quantize int8")
        if self.config.checkpoint.lora_modules:
            remedies.append("give fewer --lora-modules")
        if self.dtype == torch.float32:
            remedies.append("use --dtype float16")
        return remedies


def gib(byte_count: int) -> str:
    return f"{byte_count / _GIB:.1f} GiB"


def _error(need: str, has: str, remedies: list[str]) -> StartError:
    advice = "; or ".join(remedies) or "use a smaller model"
    return StartError(f"the model does not fit in memory: it needs {need}, and {has}; {advice}")


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Look at the errors behind this one too: a capture that fails raises a second one as it ends."""
    while error is not None:
        is_said = any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
        if is_said or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        error = error.__context__
    return False
