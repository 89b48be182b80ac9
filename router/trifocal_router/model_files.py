"""The part of the models package that a launcher needs."""

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.hub import find_adapter, find_checkpoint

__all__ = ["Checkpoint", "CheckpointError", "find_adapter", "find_checkpoint"]
