"""From a request as the user wrote it to tokens, positions and pixels. `pipeline.py` has the stages in order."""
