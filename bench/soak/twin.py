"""Writes the twin for the costly clients to a folder, which `python -m bench.soak --model FOLDER` can then reuse."""

import argparse
import json
import os
import shutil
from pathlib import Path

CONTEXT = 32_768
_TOKEN_FIELDS = [
    "vocab_size",
    "bos_token_id",
    "eos_token_id",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
]


def write_twin(folder: Path) -> Path:
    """Write the Qwen2-VL twin with the real context, and the real vocabulary if TRIFOCAL_TEST_CHECKPOINTS has it."""
    from tests.support import twins  # here, since it imports torch and transformers

    folder.mkdir(parents=True, exist_ok=True)
    checkpoints = os.environ.get("TRIFOCAL_TEST_CHECKPOINTS")
    if not checkpoints:
        return twins.write_qwen2_vl(folder, max_position_embeddings=CONTEXT)

    real = Path(checkpoints, "Qwen2-VL-2B-Instruct")
    config = json.loads((real / "config.json").read_text())
    twins.write_qwen2_vl(folder, max_position_embeddings=CONTEXT, **{name: config[name] for name in _TOKEN_FIELDS})
    for name in "vocab.json", "merges.txt":
        shutil.copyfile(Path(checkpoints, "qwen2-vocabulary", name), folder / name)
    for name in "tokenizer_config.json", "chat_template.json", "generation_config.json":
        shutil.copyfile(real / name, folder / name)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.soak.twin", description=__doc__)
    parser.add_argument("folder", type=Path)
    write_twin(parser.parse_args().folder)
