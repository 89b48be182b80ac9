"""Counts the Triton specialisations that a warm-up reaches on the `meta` device, and those that traffic adds."""

import tempfile
from pathlib import Path

import pytest

from tests.support import twins
from tests.support.late_compiles import find_late_compiles


def main() -> None:
    for name, write in ("Qwen2.5-VL", twins.write_qwen2_5_vl), ("Qwen3-VL", twins.write_qwen3_vl):
        for quantize in None, "int8", "int4":
            with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
                warm, late = find_late_compiles(write(Path(folder)), monkeypatch, quantize)
            weights = quantize or "bfloat16"
            print(f"{name}'s twin in {weights}: {len(warm)} compiles in the warm-up, {len(late)} after it")


if __name__ == "__main__":
    main()
