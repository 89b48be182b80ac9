"""A step's budget for prompt work, which the vision tower and the prompts' chunks share."""

from collections.abc import Iterator

_ROW_MULTIPLE = 24  # a whole number of register tiles; fewer rows would waste the pass over the weights


class FlopsBudget:
    """The floating-point operations that are left to the current step. Its owner refills it between steps.

    Work is paid for by the row of a matrix: a patch or a token. The budget can be overdrawn by up to `_ROW_MULTIPLE`
    rows at a time, so work always advances.
    """

    def __init__(self, left: float = 0) -> None:
        self.left = left

    def take(self, rows: int, flops_per_row: int, max_rows: int) -> int:
        """Pay for as many of `rows` as the budget allows, at most `max_rows`, and return their number."""
        wanted = min(rows, max_rows)
        affordable = int(min(self.left / flops_per_row, max_rows))
        if affordable < wanted:
            affordable = max(1, -(-affordable // _ROW_MULTIPLE)) * _ROW_MULTIPLE
        count = min(wanted, affordable)
        self.left -= count * flops_per_row
        return count

    def ranges(self, rows: int, flops_per_row: int, max_rows: int) -> Iterator[slice]:
        """Cover `rows` in ranges of at most `max_rows`. Each is sized and paid for only when it is asked for."""
        start = 0
        while start < rows:
            count = self.take(rows - start, flops_per_row, max_rows)
            yield slice(start, start + count)
            start += count
