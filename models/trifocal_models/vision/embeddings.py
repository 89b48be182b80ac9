"""Writes the vision tower's results straight into the tensors in which the images' embeddings will stay."""

from collections import deque

from torch import Tensor


class EmbeddingWriter:
    """Fills each image's [tokens, vectors, hidden] embeddings. Each vector is written in the order of the tokens."""

    def __init__(self, embeddings: list[Tensor], vectors: int) -> None:
        # For each vector, views of what is still to be written.
        self._unwritten = [deque(image[:, vector] for image in embeddings) for vector in range(vectors)]

    def append(self, vector: int, values: Tensor) -> None:
        """Write one vector of the next tokens, which may belong to several images. values: [tokens, hidden]."""
        unwritten = self._unwritten[vector]
        while len(values):
            target = unwritten.popleft()
            count = min(len(target), len(values))
            target[:count] = values[:count]
            values = values[count:]
            if count < len(target):
                unwritten.appendleft(target[count:])
