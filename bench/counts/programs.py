"""Counts the programs of one layer's attention on an H100, and watches in Triton's interpreter which of them work.

A program works if it stores a result and, unless it only joins the results of others, goes over at least one key.
"""

from tests.support.interpreter import run_interpreted

HEADS = 28  # Qwen2.5-VL-7B's
KV_HEADS = 4
LONG_ROW = (1, 32768)  # queries, keys
CONTEXT = 128_000  # which a graph's page table covers


def main() -> None:
    run_interpreted("bench.counts.programs", "print_counts")


def print_counts() -> None:
    from tests.support.programs import watch_attention  # imports Triton, which must be told to interpret first

    rows = [(1, 100 + 7 * index) for index in range(127)]
    mixed_steps = {
        "127 rows and a chunk of 4,096": [*rows, (4096, 4096)],
        "127 rows and five chunks": [*rows, (2500, 2500), (1000, 3000), (500, 500), (79, 79), (17, 900)],
    }
    for name, sequences in mixed_steps.items():
        programs = watch_attention(HEADS, KV_HEADS, sequences)
        working = sum(program.works for program in programs)
        print(f"{name}: {len(programs):,} programs a layer, {working:,} work ({len(programs) / working:.2f} times)")

    long_steps = {
        "among 64 rows, in a graph": ([(1, 256)] * 63 + [LONG_ROW], CONTEXT),
        "among 256 rows, in a graph": ([(1, 256)] * 255 + [LONG_ROW], CONTEXT),
        "among 64 rows, beside a chunk of 256": ([(1, 256)] * 63 + [LONG_ROW, (256, 256)], 0),
    }
    for name, (sequences, table_tokens) in long_steps.items():
        programs = watch_attention(HEADS, KV_HEADS, sequences, table_tokens)
        longest = max(program.keys for program in programs)
        print(f"A row of 32,768 keys {name} (the others have 256): the longest program has {longest:,} keys")


if __name__ == "__main__":
    main()
