"""SmolVLM2's twin, and transformers' processor for it, which here runs without torchvision."""

import io
from functools import cached_property, partial
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata, read_video_pyav

from tests.support.oracle import Oracle
from tests.support.twins import CORPUS, TEXT_SIZES, write_json, write_vocabulary, write_weights

REAL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# Like the published one, it has no place for a video.
_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '' if message.content[0].type == 'image' else ' ' }}{% for part in message.content %}"
    "{% if part['type'] == 'text' %}{{ part.text }}{% elif part['type'] == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def write_smolvlm2(folder):
    """As in the 2.2B, a tile is not a whole number of patches. Its vocabulary has merges at both ends of a video."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = ["<|endoftext|>", "<|im_start|>", "<global-img>", *grid, "<fake_token_around_image>", "<image>"]
    with patch("tests.support.twins.CORPUS", [*CORPUS, *["User: You\n\n"] * 9]):
        ids = write_vocabulary(folder, "GPT2Tokenizer", [*specials, "<end_of_utterance>"], eos="<end_of_utterance>")
    _write_tokenizer_file(folder, list(ids))
    text = TEXT_SIZES | {"model_type": "llama", "vocab_size": max(ids.values()) + 1, "pad_token_id": None}
    vision = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "model_type": "smolvlm",
        "torch_dtype": "bfloat16",
        "image_token_id": ids["<image>"],
        "pad_token_id": ids["<|endoftext|>"],
        "scale_factor": 3,
        "text_config": text,
        "vision_config": vision | {"image_size": 58, "patch_size": 6},
    }
    write_json(folder, "config.json", config)
    sizes = {"size": {"longest_edge": 116}, "max_image_size": {"longest_edge": 58}, "resample": 1}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    sampling = {"fps": 1, "max_frames": 12, "video_size": {"longest_edge": 58}}
    write_json(folder, "preprocessor_config.json", sizes | colours | {"video_sampling": sampling})
    write_json(folder, "processor_config.json", {"image_seq_len": 9, "processor_class": "SmolVLMProcessor"})
    write_json(folder, "chat_template.json", {"chat_template": _TEMPLATE})
    write_weights(folder)
    return folder


def _write_tokenizer_file(folder, specials):
    """As in the published checkpoints, it splits digits off first, which the class that the config names would not."""
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))


class _PillowBackend(BaseVideoProcessor):
    """The three operations for which transformers calls torchvision. Videos are [..., 3, height, width]."""

    def convert_to_rgb(self, video):
        return video

    def resize(self, video, size, resample, **_):
        frames = video.flatten(0, -4).permute(0, 2, 3, 1).numpy()
        resized = np.stack([Image.fromarray(frame).resize((size.width, size.height), resample) for frame in frames])
        return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, video.shape[:-3])

    def normalize(self, video, mean, std, **_):
        return (video - torch.as_tensor(mean).view(3, 1, 1)) / torch.as_tensor(std).view(3, 1, 1)


class _VideoProcessor(SmolVLMVideoProcessor, _PillowBackend):
    pass


class _Processor(SmolVLMProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """transformers would look the video processor's class up, and refuse for want of torchvision."""


class Smolvlm2Oracle(Oracle):
    """A video is a file's bytes, of which transformers reads and samples the frames, or frames with their `fps`."""

    @cached_property
    def processor(self):
        settings, _ = SmolVLMProcessor.get_processor_dict(self.folder)
        return _Processor(
            SmolVLMImageProcessorPil.from_pretrained(self.folder),
            self.tokenizer,
            _VideoProcessor.from_pretrained(self.folder),
            settings["image_seq_len"],
            settings["chat_template"],
        )

    def frames(self, video):
        """Return a video's sampled frames, as [frames, height, width, 3], and its metadata."""
        fps = video.sampling.fps
        if isinstance(video.source, bytes):
            sample = self.processor.video_processor.sample_frames
            return read_video_pyav(
                io.BytesIO(video.source), partial(sample, fps=fps, num_frames=video.sampling.max_frames)
            )
        count = len(video.source)
        return np.stack(video.source), VideoMetadata(
            count, fps, duration=count / fps, frames_indices=list(range(count))
        )

    def inputs(self, prompt):
        processor = self.processor
        if hasattr(prompt, "messages"):
            text = processor.apply_chat_template(prompt.messages, add_generation_prompt=True)
        else:
            text = prompt.text
        media = {"images": [], "videos": [], "video_metadata": []}
        pixels = []  # the processor gives those of images and of videos one name, so they are put in order here
        for item in prompt.media:
            if item.kind == "image":
                media["images"].append(item.source)
                pixels.append(processor.image_processor([[item.source]], return_tensors="pt")["pixel_values"])
            else:
                frames, metadata = self.frames(item)
                media["videos"].append(frames)
                media["video_metadata"].append(metadata)
                pixels.append(processor.video_processor([frames], return_tensors="pt")["pixel_values"])
        given = {name: [items] for name, items in media.items() if items}
        inputs = processor(text=[text], **given, return_tensors="pt")
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]} | (
            {"pixel_values": torch.cat(pixels, dim=1)} if pixels else {}
        )
