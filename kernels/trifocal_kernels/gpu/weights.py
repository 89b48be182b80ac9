"""The packed form of a quantised weight, and the one way in which products and experts load a tile of it.

Codes are packed in 32-bit words. Shifting and masking a word leaves two neighbouring columns in its halves, which is
what a tensor core wants in a register. Read as a 16-bit float, such a half is its code times a tiny power of two, and
often subnormal. So no conversion instruction is needed: those for integers are slow, and cards before sm_89 have none
for FP8. One fused multiply-add magnifies both codes and subtracts their zero, exactly.

A chunk is 8 words of one output: 64 columns of 4 bits, or 32 of 8. Its column `16 * plane + 2 * word + half` is the
code number `plane` in that half of that word. The chunks of 8 outputs lie together, as a warp reads them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.quantization import QuantizedWeight, WeightFormat, pack_nibbles, unpack_nibbles

_CODES_AT_ONCE = 1 << 26  # while packing, which bounds its copies
_WHOLE_ROW = 1 << 30  # the size of a row's only group, so that all lengths of row share a kernel
_GATHERED_COLUMNS = 1024
_CODE_TYPES = {
    None: "floats",
    WeightFormat.INT8: "int8",
    WeightFormat.GROUPED_INT8: "int8",
    WeightFormat.INT4: "int4",
    WeightFormat.FP8: "fp8",
}
_INT8_OFFSET = tl.constexpr(128)  # added to codes and zeros, so that no code is negative


@dataclass(frozen=True)
class PackedWeight:
    """Some matrices of one shape, whose values are `(code - zero) * group's scale * output's scale`.

    An output's scale is applied to float32 sums. A group's is applied to the codes, in the activations' dtype. It is
    relative to its output's largest, so that it neither overflows nor underflows in float16. Codes and zeros count
    in `_unit`s.
    """

    codes: Tensor  # [matrices, outputs / 8, chunks, 8, 8], int32. Or [matrices, outputs, columns] of floats.
    format: WeightFormat | None  # None for floats
    outputs: int  # of each matrix
    columns: int
    output_scales: Tensor | None = None  # [matrices, outputs], float32
    groups: Tensor | None = None  # [matrices, groups, outputs, 2]: a scale and a zero. None if neither is needed.
    group_size: int = _WHOLE_ROW
    order: Tensor | None = None  # [columns], or for each expert [experts, columns]

    @property
    def kind(self) -> tuple[object, ...]:
        """All that Triton may compile another kernel for."""
        return self.format, self.outputs, self.columns, self.group_size, self.groups is None, self.order is None

    def arguments(self) -> dict[str, object]:
        """Return what a kernel needs in order to load tiles and to scale their sums."""
        return {
            "codes": self.codes,
            "groups": self.groups,
            "output_scales": self.output_scales,
            "outputs": self.outputs,
            "columns": self.columns,
            "FORMAT": _CODE_TYPES[self.format],
            "GROUP_SIZE": self.group_size,
        }


@triton.constexpr_function
def _magnification(is_fp8: bool, is_bfloat16: bool) -> float:
    """Return what the bits of a code are multiplied by, once they are read as a float."""
    if is_fp8:
        return 2.0**120 if is_bfloat16 else 1.0
    return 2.0**127 if is_bfloat16 else 2.0**15


@triton.constexpr_function
def _unit(is_fp8: bool, is_bfloat16: bool) -> float:
    """Return what a code of 1 has then become. The outputs' scales make up for it."""
    if is_fp8:
        as_read = 2.0**-120 if is_bfloat16 else 2.0**-8  # the exponents' biases differ
    else:
        as_read = 2.0**-133 if is_bfloat16 else 2.0**-24  # the smallest subnormal
    return as_read * _magnification(is_fp8, is_bfloat16)


def pack_weight(weight: QuantizedWeight, matrices: int, device: torch.device, dtype: torch.dtype) -> PackedWeight:
    """Pack a weight or a stack, whose rows are cut into so many matrices."""
    weight = weight.map(lambda tensor: tensor.reshape(matrices, -1, tensor.shape[-1]))
    outputs = weight.codes.shape[1]
    order = None if weight.order is None else weight.order.to(device).contiguous()
    codes = _pack_codes(weight, device)
    scales = weight.scales.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    unit = _unit(weight.format == WeightFormat.FP8, dtype == torch.bfloat16)
    is_one_group = scales.shape[-1] == 1
    if is_one_group and weight.zeros is None:
        return PackedWeight(codes, weight.format, outputs, weight.columns, scales[..., 0] / unit, order=order)

    largest = scales.abs().amax(-1).clamp(min=torch.finfo(torch.float32).tiny)
    output_scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)  # a power of two rounds nothing
    groups = torch.zeros(matrices, scales.shape[-1], outputs, 2, dtype=dtype, device=device)
    groups[..., 0] = scales.div_(output_scales[..., None]).mT
    if weight.zeros is not None:
        groups[..., 1] = weight.zeros.to(device).mT
    if weight.format == WeightFormat.GROUPED_INT8:
        groups[..., 1] += _INT8_OFFSET.value
    groups[..., 1] *= unit
    group_size = _WHOLE_ROW if is_one_group else weight.group_size
    return PackedWeight(codes, weight.format, outputs, weight.columns, output_scales / unit, groups, group_size, order)


def _pack_codes(weight: QuantizedWeight, device: torch.device) -> Tensor:
    matrices, outputs, _ = weight.codes.shape
    is_int4 = weight.format == WeightFormat.INT4
    planes = 4 if is_int4 else 2
    chunks = triton.cdiv(weight.columns, 16 * planes)
    packed = torch.empty(matrices, triton.cdiv(outputs, 8), chunks, 8, 8, dtype=torch.int32, device=device)
    matrices_at_once = max(1, _CODES_AT_ONCE // (outputs * weight.columns))
    blocks_at_once = max(1, _CODES_AT_ONCE // (8 * weight.columns))
    for first in range(0, matrices, matrices_at_once):
        own = slice(first, first + matrices_at_once)
        for block in range(0, packed.shape[1], blocks_at_once):
            codes = weight.codes[own, 8 * block : 8 * (block + blocks_at_once)].view(torch.uint8).to(device)
            if is_int4:
                codes = unpack_nibbles(codes)
            elif weight.format != WeightFormat.FP8:
                codes = codes ^ _INT8_OFFSET.value
            codes = functional.pad(codes, (0, 16 * planes * chunks - codes.shape[2], 0, -codes.shape[1] % 8))
            # To [matrices, blocks, chunks, outputs, words, halves * planes].
            codes = codes.reshape(len(codes), -1, 8, chunks, planes, 8, 2).permute(0, 1, 3, 2, 5, 6, 4).flatten(-2)
            words = (pack_nibbles(codes) if is_int4 else codes).contiguous().view(torch.int32)
            packed[own, block : block + blocks_at_once] = words[..., 0]
    return packed


def look_up(table: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Return some rows of an INT8 weight that was packed for this dtype."""
    assert table.format == WeightFormat.INT8 and table.output_scales is not None
    chunks = table.codes[0, ids // 8, :, ids % 8].contiguous().view(torch.uint8)  # [ids, chunks, 32]
    codes = (chunks ^ _INT8_OFFSET.value).view(torch.int8).unflatten(-1, (16, 2)).mT.flatten(-3)
    scales = table.output_scales[0, ids, None] * _unit(False, dtype == torch.bfloat16)
    return (codes[..., : table.columns] * scales).to(dtype)


def in_order(x: Tensor, order: Tensor, experts: Tensor | None = None) -> Tensor:
    """Return the inputs that a weight's columns multiply. For a stack, `experts` names those of each row of `x`."""
    rows = len(x) if experts is None else experts.numel()
    columns = order.shape[-1]
    out = x.new_empty(rows, columns)
    grid = rows, triton.cdiv(columns, _GATHERED_COLUMNS)
    gather_inputs[grid](out, x, order, experts, rows // len(x), x.shape[1], columns, _GATHERED_COLUMNS)
    return out


@triton.jit(do_not_specialize=["copies", "inputs", "columns"], do_not_specialize_on_alignment=["x", "order"])
def gather_inputs(
    out: tl.tensor,  # [rows * copies, columns]
    x: tl.tensor,  # [rows, inputs]
    order: tl.tensor,  # [experts or 1, columns]
    experts: tl.tensor,  # [rows * copies], or None
    copies: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if experts is not None:
        order += tl.load(experts + row) * columns
    source = tl.load(order + column, column < columns, -1)
    values = tl.load(x + row // copies * inputs + source, source >= 0, 0.0)
    tl.store(out + row * columns + column, values, column < columns)


@triton.jit
def add_product(
    sums: tl.tensor,  # [some outputs, some rows], float32
    x: tl.tensor,  # [some columns, those rows], with zeros beyond the last column
    codes: tl.tensor,
    groups: tl.tensor,
    matrix: tl.tensor,
    first_output: tl.tensor,
    first_column: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return `sums + tile @ x`. The weights are on the left, since Hopper takes only that operand from registers."""
    HEIGHT: tl.constexpr = sums.shape[0]
    WIDTH: tl.constexpr = x.shape[0]
    tile = load_tile(
        codes, groups, matrix, first_output, first_column, outputs, columns, FORMAT, GROUP_SIZE, HEIGHT, WIDTH, x.dtype
    )
    if x.shape[1] == 1:  # without tensor cores, `dot` would pass the tile through shared memory
        sums += tl.sum(tile.to(tl.float32) * x.reshape(1, WIDTH).to(tl.float32), 1, keep_dims=True)
    else:
        sums = tl.dot(tile, x, sums, input_precision="ieee")
    return sums


@triton.jit
def load_tile(
    codes: tl.tensor,
    groups: tl.tensor,
    matrix: tl.tensor,  # int64
    first_output: tl.tensor,  # a multiple of BLOCK_OUTPUTS
    first_column: tl.tensor,  # a multiple of BLOCK_COLUMNS
    outputs: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,  # at least 64
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_OUTPUTS, BLOCK_COLUMNS] of a matrix, without its outputs' scales. Beyond its edges it is finite."""
    output = first_output + tl.arange(0, BLOCK_OUTPUTS)
    if FORMAT == "floats":
        column = first_column + tl.arange(0, BLOCK_COLUMNS)
        exists = (output < outputs)[:, None] & (column < columns)[None, :]
        values = tl.load(codes + (matrix * outputs + output[:, None]) * columns + column[None, :], exists, 0.0)
    else:
        BITS: tl.constexpr = 4 if FORMAT == "int4" else 8
        pairs = _load_pairs(
            codes, matrix, first_output, first_column, outputs, columns, BITS, BLOCK_OUTPUTS, BLOCK_COLUMNS
        )
        HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
        if FORMAT == "fp8":
            pairs = (pairs & 0x00800080) << 8 | (pairs & 0x007F007F) << (HALF.fp_mantissa_width - 3)
        else:
            pairs &= 0x000F000F if FORMAT == "int4" else 0x00FF00FF
        halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        values = halves.reshape(BLOCK_OUTPUTS, BLOCK_COLUMNS).to(HALF, bitcast=True).to(DTYPE)
        values *= _magnification(FORMAT == "fp8", DTYPE.is_bf16())

        if groups is not None:
            RUN: tl.constexpr = min(GROUP_SIZE & -GROUP_SIZE, BLOCK_COLUMNS)  # so many columns never span two groups
            group = (first_column + RUN * tl.arange(0, BLOCK_COLUMNS // RUN)) // GROUP_SIZE
            scales, zeros = _load_groups(groups, matrix, output, group, outputs, tl.cdiv(columns, GROUP_SIZE))
            values = values.reshape(BLOCK_OUTPUTS, BLOCK_COLUMNS // RUN, RUN)
            if FORMAT != "fp8":
                values -= zeros[:, :, None]
            values = (values * scales[:, :, None]).reshape(BLOCK_OUTPUTS, BLOCK_COLUMNS)
        elif FORMAT != "fp8":
            values -= _INT8_OFFSET * _unit(False, DTYPE.is_bf16())
    return values


@triton.jit
def _load_pairs(
    codes: tl.tensor,
    matrix: tl.tensor,
    first_output: tl.tensor,
    first_column: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_OUTPUTS, BLOCK_COLUMNS / 2] words, each with a code in the lowest bits of either half."""
    PLANES: tl.constexpr = 16 // BITS
    CHUNKS: tl.constexpr = BLOCK_COLUMNS // (16 * PLANES)
    blocks = tl.cdiv(outputs, 8)
    block_words = tl.cdiv(columns, 16 * PLANES) * 64
    block = first_output // 8 + tl.arange(0, BLOCK_OUTPUTS // 8)
    word = first_column // (16 * PLANES) * 64 + tl.arange(0, CHUNKS * 64)
    exists = (block < blocks)[:, None] & (word < block_words)[None, :]
    words = tl.load(codes + (matrix * blocks + block[:, None]) * block_words + word[None, :], exists, 0)
    words = words.to(tl.uint32).reshape(BLOCK_OUTPUTS // 8, CHUNKS, 8, 8).permute(0, 2, 1, 3)
    words = words.reshape(BLOCK_OUTPUTS, CHUNKS, 8)
    # Not every way of writing this stays in registers: a reshape that adds the planes goes through shared memory.
    if BITS == 4:
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)).permute(0, 1, 3, 4, 2)
    else:
        pairs = tl.join(words, words >> 8).permute(0, 1, 3, 2)
    return pairs.reshape(BLOCK_OUTPUTS, BLOCK_COLUMNS // 2)


@triton.jit
def _load_groups(
    groups: tl.tensor, matrix: tl.tensor, output: tl.tensor, group: tl.tensor, outputs: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scales and the zeros, [output, group]. One load has both, as Triton prefetches only whole words."""
    DTYPE: tl.constexpr = groups.dtype.element_ty
    index = (matrix * count + group[None, :]) * outputs + output[:, None]
    exists = (output < outputs)[:, None] & (group < count)[None, :]
    if DTYPE.is_fp32():
        scales = tl.load(groups + 2 * index, exists, 0.0)
        zeros = tl.load(groups + 2 * index + 1, exists, 0.0)
    else:
        both = tl.load(groups.to(tl.pointer_type(tl.uint32)) + index, exists, 0)
        scales = both.to(tl.uint16).to(DTYPE, bitcast=True)
        zeros = (both >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return scales, zeros
