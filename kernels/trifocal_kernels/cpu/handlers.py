"""For each operation that can be recorded, the function that reads its row of the table and calls its `team_*` routine.

Each is compiled alone, when a model first records it, so a model waits only for the operations that it has. `element`
is a null pointer, whose type says which dtype of weights or of KV cache the handler is being compiled for.
"""

from typing import Any

import numpy as np

from trifocal_kernels.cpu.arrays import CacheArrays, NormArrays, PackedLora, PackedWeight, RuleArrays, StateArrays
from trifocal_kernels.cpu.attention import team_attend
from trifocal_kernels.cpu.delta import team_gated_delta
from trifocal_kernels.cpu.experts import team_mix_experts
from trifocal_kernels.cpu.gate import team_sigmoid_gate
from trifocal_kernels.cpu.jit import handler, routine
from trifocal_kernels.cpu.linear import team_linear
from trifocal_kernels.cpu.lora import team_add_lora
from trifocal_kernels.cpu.norm import team_normalize
from trifocal_kernels.cpu.rotary import team_rotate_and_cache
from trifocal_kernels.cpu.rowwise import team_activate, team_copy_columns
from trifocal_kernels.cpu.simd import Pointer
from trifocal_kernels.cpu.table import Run, array, buffer, each_element
from trifocal_kernels.cpu.team import Team


@routine
def _norm(record: Any) -> NormArrays:
    return NormArrays(array(record.vectors, np.float32, 2), record.epsilon)


@routine
def _weight(record: Any, element: Pointer) -> PackedWeight:
    panels = array(record.panels, element, 4)
    scales_and_biases = array(record.scales_and_biases, np.float32, 3)
    orders = array(record.orders, np.int32, 2)
    return PackedWeight(panels, scales_and_biases, record.depth, orders, array(record.column_sizes, np.float32, 2))


@routine
def _cache(record: Any, element: Pointer) -> CacheArrays:
    return CacheArrays(array(record.keys, element, 5), array(record.values, element, 5))


@handler
def linear(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    out = buffer(op.target, run)
    x = buffer(op.source, run)
    weight = _weight(op.weight, element)
    return team_linear(team, out, x, weight, op.activation, op.accumulate, _norm(op.norm), run.workspace)


@handler
def add_lora(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    lora = PackedLora(
        array(op.lora.lines, element, 2),
        array(op.lora.adapters, np.int32, 2),
        array(op.lora.pieces, np.int32, 2),
        array(op.lora.scales, np.float32, 1),
        op.lora.width,
        op.lora.most_pieces,
    )
    return team_add_lora(team, buffer(op.target, run), buffer(op.source, run), lora, run.adapter_blocks, run.workspace)


@handler
def copy_columns(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    return team_copy_columns(team, buffer(op.target, run), buffer(op.source, run), op.first_column)


@handler
def activate(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    return team_activate(team, buffer(op.target, run), buffer(op.source, run), op.activation)


@handler
def normalize(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    return team_normalize(team, buffer(op.target, run), buffer(op.source, run), _norm(op.norm))


@handler
def sigmoid_gate(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    return team_sigmoid_gate(team, buffer(op.target, run), buffer(op.source, run))


@handler
def rotate_and_cache(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    qkv = buffer(op.target, run)
    cos_sin = run.cos_sin if op.is_rotated else run.cos_sin[:0]
    return team_rotate_and_cache(team, qkv, _norm(op.norm), cos_sin, _cache(op.cache, element), run.slot_mapping)


@handler
def attend(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    return team_attend(team, buffer(op.target, run), buffer(op.source, run), _cache(op.cache, element), run.attention)


@handler
def gated_delta(team: Team, op: Any, run: Run, element: Pointer) -> Team:
    rule = RuleArrays(
        array(op.rule.convolution, np.float32, 2),
        array(op.rule.decay_rates, np.float32, 1),
        array(op.rule.step_biases, np.float32, 1),
        array(op.rule.norm_weight, np.float32, 1),
        op.rule.epsilon,
    )
    cache = StateArrays(
        array(op.states.matrices, np.float32, 5),
        array(op.states.history, np.float32, 3),
        array(op.states.draft_inputs, np.float32, 2),
    )
    return team_gated_delta(team, buffer(op.target, run), buffer(op.source, run), rule, cache, run.states)


@handler
def mix_experts(team: Team, op: Any, run: Run, elements: Pointer) -> Team:
    out = buffer(op.target, run)
    x = buffer(op.source, run)
    logits = buffer(op.router_logits, run)
    gate_up_element, down_element = each_element(elements)
    gate_up = _weight(op.weight, gate_up_element)
    down = _weight(op.down, down_element)
    return team_mix_experts(
        team, out, x, logits, gate_up, down, op.expert_width, op.active, op.accumulate, run.workspace
    )
