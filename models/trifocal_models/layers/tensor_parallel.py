"""The layers through which tensor parallel ranks exchange results, as in Megatron-LM. One rank exchanges nothing.

A layer that is split by its outputs (column parallel) needs no exchange, and is a `Projection` of this rank's rows.
"""

from dataclasses import dataclass

from torch import Tensor

from trifocal_kernels.operands import Linear
from trifocal_kernels.reference import Kernels
from trifocal_models.layers.projection import Projection
from trifocal_models.ranks import Ranks


@dataclass(frozen=True)
class RowParallelLinear:
    """A linear layer of which each rank has some of the inputs. Only the first rank has its bias."""

    linear: Projection
    ranks: Ranks

    def forward(self, kernels: Kernels, x: Tensor, adapters: Tensor | None, residual: Tensor) -> Tensor:
        """Return `residual + linear(x)` on every rank. The residual, which may be overwritten, is counted once."""
        partial_sum = self.linear.forward(kernels, x, adapters, residual=residual if self.ranks.index == 0 else None)
        return self.ranks.all_reduce(partial_sum)


def vocab_parallel_embedding(kernels: Kernels, ranks: Ranks, table: Linear, ids: Tensor) -> Tensor:
    """Look up [tokens] ids in a table of which each rank has an equal run of rows. Returns [tokens, hidden]."""
    if ranks.count == 1:
        return kernels.embedding(table, ids)
    rows = ids - ranks.index * table.outputs
    nearest = rows.clamp(0, table.outputs - 1)
    is_own = nearest == rows
    return ranks.all_reduce(kernels.embedding(table, nearest) * is_own[:, None])


def gather_columns(ranks: Ranks, x: Tensor) -> Tensor:
    """Put the ranks' results of a column parallel layer side by side: [rows, outputs] to [rows, ranks * outputs]."""
    if ranks.count == 1:
        return x
    return ranks.gather(x).transpose(0, 1).flatten(1)
