from dataclasses import replace

import pytest
import torch

from tests.support.twins import TWINS
from trifocal_kernels.operands import NO_STATE, AttentionMetadata, StateMetadata
from trifocal_kernels.reference import Kernels
from trifocal_kernels.select import tuned_kernels
from trifocal_models.layers.decoder import ForwardBatch
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("family", TWINS)
def test_fused_layers_give_the_bits_of_their_operations(family, request, monkeypatch):
    """A prompt with an image, whose DeepStack features split the run of layers, and then one with only text."""
    kernels = tuned_kernels(torch.device("cpu"), torch.bfloat16)
    model = ModelConfig(Checkpoint(request.getfixturevalue(family))).load(kernels)
    torch.manual_seed(0)
    with_image = ForwardBatch(
        input_ids=torch.randint(300, [40]).int(),
        position_ids=torch.randint(99, [3, 40]).int(),
        slot_mapping=torch.arange(40).int(),
        attention=AttentionMetadata(integers([0, 40]), integers([40]), integers([[0, 1]]), 40, causal=True),
        image_tokens=torch.arange(3, 12),
        image_embeddings=torch.randn(9, *model.tower.embedding_shape),
        states=StateMetadata(*map(integers, [[0, 40], [NO_STATE], [0], [0, 0], [NO_STATE] * 40]), running_count=0),
    )

    def hidden_states():
        cache = model.decoder.new_cache(2, 32, states=1, drafted_tokens=1)
        batches = with_image, replace(with_image, image_embeddings=None)
        return torch.stack([model.decoder.forward(batch, cache) for batch in batches])

    with monkeypatch.context() as patch:
        patch.setattr(kernels, "linear", None)  # a fused run does not come back to Python for it
        fused = hidden_states()
    monkeypatch.setattr(type(kernels), "fuse", Kernels.fuse)
    assert torch.equal(fused, hidden_states())
