"""The part of the models package that a launcher needs."""

from trifocal_models.checkpoint import Checkpoint, CheckpointError
from trifocal_models.hub import find_adapter, find_checkpoint

__all__ = ["Checkpoint", "CheckpointError", "find_adapter", "find_checkpoint"]
