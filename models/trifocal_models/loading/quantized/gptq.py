"""Reads GPTQ's layout, which packs its codes along the inputs and its zeros along the outputs."""

from trifocal_kernels.quantization import QuantizedWeight
from trifocal_models.loading.quantized.config import Layout, Quantization
from trifocal_models.loading.quantized.stored import StoredWeight
from trifocal_models.loading.quantized.words import WORDS, as_codes, as_zeros, read_scattered_groups, word_count
from trifocal_models.loading.tensors import TensorFiles

MARKERS = ("qweight",)
_ONE_IN_EACH_SLOT = {4: 0x11111111, 8: 0x01010101}


def read(files: TensorFiles, quantization: Quantization, name: str, outputs: int, inputs: int) -> StoredWeight:
    def fits(layout: Layout) -> bool:
        has_its_bits = files.fits(f"{name}.qweight", [word_count(inputs, layout.bits), outputs])
        return has_its_bits and files.fits(f"{name}.scales", layout.scales_shape(outputs, inputs)[::-1])

    layout = next(filter(fits, quantization.layouts), quantization.layouts[0])
    bits = layout.bits
    group_size = layout.group_size or inputs
    _, groups = layout.scales_shape(outputs, inputs)
    codes = files.take(f"{name}.qweight", [word_count(inputs, bits), outputs], WORDS)
    scales = files.take(f"{name}.scales", [groups, outputs])
    zeros = files.take(f"{name}.qzeros", [groups, word_count(outputs, bits)], WORDS)
    if quantization.zeros_are_less_one:  # as whole words, so a zero of 0 has borrowed from its neighbour
        zeros = zeros + _ONE_IN_EACH_SLOT[bits]
    weight = QuantizedWeight(
        as_codes(codes.T.contiguous(), bits, inputs), scales.T, as_zeros(zeros, bits, outputs), group_size, inputs
    )
    return StoredWeight(weight, read_scattered_groups(files, f"{name}.g_idx", inputs, group_size))
