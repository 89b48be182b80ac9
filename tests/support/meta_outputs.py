"""Lets an engine core commit steps on the meta device, which has no values to copy to the host."""

import torch

from trifocal_shard.execution import model_runner


def make_up_tokens(monkeypatch):
    """Every sample then reads as the token 0. Return a list that gets each output's device and length as it is read."""
    outputs = []

    def download(tensor):
        def wait():
            outputs.append((tensor.device, len(tensor)))
            return torch.zeros(tensor.shape)

        return wait

    monkeypatch.setattr(model_runner, "download", download)
    return outputs
