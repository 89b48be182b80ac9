"""Rations work that can pause."""

from collections.abc import Iterator

_ROW_MULTIPLE = 24  # a whole number of register tiles; fewer rows would waste the pass over the weights


class Budget:
    """The floating-point operations left to the current slice. Its owner refills it between slices."""

    def __init__(self, left: float = 0) -> None:
        self.left = left

    def ranges(self, rows: int, flops_per_row: int, most: int) -> Iterator[slice]:
        """Cover `rows` in ranges of at most `most`, each sized when it is asked for by what is left, and paid for."""
        start = 0
        while start < rows:
            affordable = int(min(self.left / flops_per_row, most))
            if affordable < min(rows - start, most):
                affordable = max(1, -(-affordable // _ROW_MULTIPLE)) * _ROW_MULTIPLE
            stop = min(rows, start + min(affordable, most))
            self.left -= (stop - start) * flops_per_row
            yield slice(start, stop)
            start = stop
