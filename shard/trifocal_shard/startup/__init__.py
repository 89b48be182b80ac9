"""From a checkpoint to an engine core that has already run."""
