"""Each kernel beside the reference, at real models' head sizes."""

import traceback
from itertools import accumulate

import pytest
import torch

from trifocal_kernels.check import AttentionShape, DeltaShape, ExpertsShape, ProjectionStep, cases, compare
from trifocal_kernels.check.case import Inputs
from trifocal_kernels.check.delta import random_rule
from trifocal_kernels.check.experts import random_experts
from trifocal_kernels.operands import NO_STATE, AttentionMetadata, LoraFactors, StateMetadata
from trifocal_kernels.quantization import WeightFormat
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels

SHAPES = [
    AttentionShape(9, 3, 64, 32, causal=True),  # SmolVLM-256M
    AttentionShape(12, 12, 64, 128, causal=False),
    AttentionShape(12, 2, 128, 32, causal=True),  # Qwen2-VL-2B
    AttentionShape(28, 4, 128, 32, causal=True),  # Qwen2-VL-7B
    AttentionShape(16, 16, 80, 128, causal=False),
    AttentionShape(32, 8, 128, 32, causal=True, is_normed=True),  # Qwen3-VL-4B
    AttentionShape(16, 16, 72, 128, causal=False),  # Qwen3-VL-8B
    WeightFormat.INT8,
]
HYBRID_SHAPES = {
    "wide heads": [
        AttentionShape(heads, kv_heads, 256, 32, causal=True, is_normed=True, rotary_dim=64)
        for heads, kv_heads in [(8, 2), (24, 4)]  # Qwen3.5-0.8B and 27B
    ],
    "delta": [DeltaShape(16, 48, 128, 128, taps=4), DeltaShape(2, 2, 128, 128, taps=4)],  # 27B, and 0.8B on 8 ranks
    "experts": [ExpertsShape(256, 8), ExpertsShape(256, 8, WeightFormat.INT8)],
}
QUANTIZED_SHAPES = {
    "int4": [WeightFormat.INT4, ExpertsShape(16, 4, WeightFormat.INT4)],
    "fp8": [WeightFormat.FP8, ExpertsShape(16, 4, WeightFormat.FP8)],
    "grouped int8": [WeightFormat.GROUPED_INT8],
    "adapters": [*ProjectionStep],
}


def group_of(case):
    """Groups are separate tests, so that a kernel which breaks the CUDA context spoils only its own."""
    if "attention" in case.name:
        return "attention"
    return "int8" if "int8" in case.name else "other"


@pytest.mark.parametrize("group", ["attention", "other", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_match_the_reference(device, dtype, group):
    kernels = tuned_kernels(torch.device(device), dtype)
    assert_all_match(kernels, [case for case in cases(kernels, SHAPES) if group_of(case) == group])


@pytest.mark.slow
@pytest.mark.parametrize("group", HYBRID_SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_kernels_of_hybrids_and_experts_match_the_reference(device, dtype, group):
    kernels = tuned_kernels(torch.device(device), dtype)
    assert_all_match(kernels, cases_of_only(kernels, HYBRID_SHAPES[group]))


@pytest.mark.slow
@pytest.mark.parametrize("group", QUANTIZED_SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantized_weights_and_adapters_match_the_reference(device, dtype, group):
    """Each of these dtypes unpacks codes in its own way. Whole requests try float32."""
    kernels = tuned_kernels(torch.device(device), dtype)
    assert_all_match(kernels, cases_of_only(kernels, QUANTIZED_SHAPES[group]))


def cases_of_only(kernels, shapes):
    of_any_model = {case.name for case in cases(kernels, [])}
    return [case for case in cases(kernels, shapes) if case.name not in of_any_model]


def assert_all_match(kernels, chosen):
    failures = []
    for case in chosen:
        print(case.name)  # so that the output of a crash or a hang names it
        try:
            comparison = compare(kernels, case)
        except Exception as error:  # a compiler can fail in any way, and the other cases still tell something
            traceback.print_exc()
            failures.append(f"{case.name} raised {type(error).__name__}")
            continue
        if not comparison.passed:
            failures.append(f"{case.name} is off by {comparison.error:.2g}, more than {comparison.tolerance:.2g}")
    assert chosen and not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_rows_in_a_large_mixed_step_match_the_reference(device, dtype):
    """A GPU splits the long row and the short chunk, and plans the rows in two blocks. Each query is judged alone."""
    heads, kv_heads, head_dim, page_size, stored_tokens = 7, 1, 128, 32, 16384
    sequences = [(1, 1 + index) for index in range(299)] + [(1, stored_tokens), (200, 200), (9, 9000)]
    query_counts, key_counts = zip(*sequences, strict=True)
    generator = torch.Generator().manual_seed(0)
    width = (heads + 2 * kv_heads) * head_dim
    stored = torch.randn(stored_tokens, width, generator=generator).to(dtype)
    queries = (3 * torch.randn(sum(query_counts), width, generator=generator)).to(dtype)  # so that a few keys count
    pages = stored_tokens // page_size
    page_table = torch.stack([torch.randperm(pages, generator=generator) for _ in sequences])

    def integers(values):
        return torch.as_tensor(values).to(device, torch.int32)

    def attend(kernels):
        cache = kernels.new_cache(pages, page_size, kv_heads, head_dim, dtype)
        slots = integers(torch.arange(stored_tokens))
        kernels.rotate_and_cache(stored.to(device, kernels.activation_dtype), None, cache, slots)
        starts = integers([0, *accumulate(query_counts)])
        metadata = AttentionMetadata(starts, integers(key_counts), integers(page_table), 200, True, decode_count=300)
        return kernels.attend(queries.to(device, kernels.activation_dtype), cache, metadata).float()

    actual = attend(tuned_kernels(torch.device(device), dtype))
    expected = attend(Kernels(torch.device(device), torch.float32))
    errors = (actual - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() <= 3 * torch.finfo(dtype).eps


@pytest.mark.slow
def test_a_crowd_gets_the_same_states_and_experts_in_every_run(device):
    """Only a GPU runs programs at once, and so could show a race: for a state, a history, or an expert's list."""
    kernels = tuned_kernels(torch.device(device), torch.bfloat16)
    inputs = Inputs(kernels, kernels.dtype)
    shape = DeltaShape(2, 6, 128, 128, taps=4)
    rule = random_rule(shape, inputs)
    experts = random_experts(ExpertsShape(128, 8), inputs, hidden=shape.output_width, width=96)
    lengths = [1, 2] * 100 + [2, 700, 1, 65]
    states = inputs.integers(torch.arange(len(lengths)))
    metadata = StateMetadata(
        query_starts=inputs.integers([0, *accumulate(lengths)]),
        sources=states,
        destinations=states,
        draft_starts=inputs.integers([0] * (len(lengths) + 1)),
        snapshot_mapping=inputs.integers([NO_STATE] * sum(lengths)),
        running_count=200,
    )
    x = inputs.floats(sum(lengths), shape.input_width)
    logits = inputs.floats(len(x), experts.count)

    def two_steps():
        cache = kernels.new_state_cache(len(lengths), shape, drafted_tokens=1)
        cache.matrices.zero_()
        cache.history.zero_()
        kernels.gated_delta(x, rule, cache, metadata)
        return kernels.mix_experts(kernels.gated_delta(x, rule, cache, metadata), logits, experts)

    first = two_steps()
    assert all(torch.equal(two_steps(), first) for _ in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 300])
def test_real_sizes_of_4_bits_and_adapters_are_right_in_every_run(device, rows):
    """A GPU splits the columns among programs that run at once, and the last to finish must see the others' sums.

    The inputs alternate, so that sums which are left from the run before would show.
    """
    outputs, depth = 1536, 8960  # Qwen2-VL-2B's `down_proj`
    runs = [[(16, 0, 1024), (16, 1024, outputs)], [], [(64, 0, outputs)]]

    def results(kernels, count):
        inputs = Inputs(kernels, torch.bfloat16)
        layer = kernels.pack(inputs.quantized(outputs, depth, format=WeightFormat.INT4, group_size=128, scale=0.01))

        def factors(rank, start, stop):
            return LoraFactors(inputs.floats(rank, depth, scale=0.01), inputs.floats(stop - start, rank), 0.2, start)

        lora = kernels.pack_lora([[factors(*run) for run in own] for own in runs], depth, outputs)
        adapters = inputs.integers((torch.arange(rows) + 1) % 4 - 1)
        both = inputs.floats(rows, depth), inputs.floats(rows, depth)
        ys = [kernels.linear(both[run % 2], layer) for run in range(count)]
        for run, y in enumerate(ys):
            kernels.add_lora(y, both[run % 2], lora, adapters)
        return torch.stack(ys).float()

    actual = results(tuned_kernels(torch.device(device), torch.bfloat16), 200 if device == "cuda" else 4)
    expected = results(Kernels(torch.device(device), torch.float32), 2)
    assert (actual[:2] - expected).abs().max() <= 3 * torch.finfo(torch.bfloat16).eps * expected.abs().max()
    assert torch.equal(actual[2:], actual[:-2])
