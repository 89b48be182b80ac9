"""A grammar that has passed its trial."""

from dataclasses import dataclass

from trifocal_router.structured.repeats import Places

_ROW_SECONDS = 0.002  # a mask that takes this long costs a step about as much as another row would


@dataclass(eq=False)
class Grammar:
    """One compiled copy of a grammar, and what its trial has shown."""

    id: int  # by which the shards know it
    compile_seconds: float
    mask_seconds: float  # for one token of one row
    memory_bytes: int
    growth_bytes: int  # that answers may add, if they add much
    lark: str  # what the shards compile, if that is not the request's own text
    places: Places | None  # if its answers have sets, in which it cannot rule out repeats
    is_compiled: bool = False  # in the current shards
    error: Exception | None = None  # why new shards could not compile it

    @property
    def row_weight(self) -> int:
        """For how many rows a row under this grammar counts."""
        return 1 + int(self.mask_seconds / _ROW_SECONDS)
