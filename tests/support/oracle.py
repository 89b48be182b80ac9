"""transformers' answers, reached without any of Trifocal's code."""

import json
from functools import cached_property

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor


def expanded(text, marker, replacements):
    first, *rest = text.split(marker)
    return first + "".join(map("".join, zip(replacements, rest, strict=True)))


def load_model(folder, dtype):
    """torch's grouped product, which is the default for experts, refuses the twins' odd widths."""
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, experts_implementation="eager").eval()


class Oracle:
    def __init__(self, folder, dtype=torch.float32, **image_settings):
        self.folder = folder = folder / "oracle" if (folder / "oracle").exists() else folder
        self.dtype, self.image_settings = dtype, image_settings
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.family = json.loads((folder / "config.json").read_text())["model_type"]
        self.is_qwen = self.family.startswith("qwen")

    @cached_property
    def model(self):
        return load_model(self.folder, self.dtype)

    @cached_property
    def processor(self):
        # The whole processors of Qwen and InternVL need torchvision, so `inputs` does their little work by hand.
        if self.family == "internvl":
            return GotOcr2ImageProcessorPil.from_pretrained(self.folder)
        return (Qwen2VLImageProcessorPil if self.is_qwen else AutoProcessor).from_pretrained(self.folder)

    def chat_text(self, messages):
        template = None
        if (file := self.folder / "chat_template.json").exists():
            template = json.loads(file.read_text())["chat_template"]
        return self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )

    def inputs(self, prompt):
        """The model's inputs for a RawPrompt or a ChatPrompt whose images are PIL images."""
        text = self.chat_text(prompt.messages) if hasattr(prompt, "messages") else prompt.text
        images = [item.source for item in prompt.media if item.kind == "image"]
        videos = [item for item in prompt.media if item.kind == "video"]
        if not prompt.media:
            return dict(self.tokenizer(text, return_tensors="pt"))
        if self.is_qwen:
            return self._qwen_inputs(text, images, videos)
        if self.family != "internvl":
            return dict(self.processor(text=text, images=[images], return_tensors="pt", **self.image_settings))
        pixels = self.processor(images, crop_to_patches=True, return_tensors="pt", **self.image_settings)
        vision = self.model.config.vision_config
        per_tile = (vision.image_size[0] // vision.patch_size[0] // 2) ** 2
        texts = [f"<img>{'<IMG_CONTEXT>' * per_tile * int(tiles)}</img>" for tiles in pixels["num_patches"]]
        text = expanded(text.replace("<image>", "<IMG_CONTEXT>"), "<IMG_CONTEXT>", texts)
        return {**self.tokenizer(text, return_tensors="pt"), "pixel_values": pixels["pixel_values"]}

    def _qwen_inputs(self, text, images, videos):
        inputs = dict(self.processor(images, return_tensors="pt", **self.image_settings)) if images else {}
        texts = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs.get("image_grid_thw", [])]
        text = expanded(text, "<|image_pad|>", texts)
        if videos:
            pixels, grids, texts = zip(*map(self._video, videos), strict=True)
            inputs |= {"pixel_values_videos": torch.cat(pixels), "video_grid_thw": torch.stack(grids)}
            frame = "<|vision_start|>{}<|vision_end|>" if self.family.startswith("qwen3") else "{}"
            text = expanded(text, frame.format("<|video_pad|>"), texts)
            if self.family == "qwen2_5_vl":
                inputs["second_per_grid_ts"] = torch.tensor([2 / video.sampling.fps for video in videos])
        inputs |= self.tokenizer(text, return_tensors="pt")
        image_id, video_id = self.tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
        kinds = (inputs["input_ids"] == image_id) + 2 * (inputs["input_ids"] == video_id)
        return inputs | {"mm_token_type_ids": kinds.int()}

    def _video(self, video):
        """The image processor doubles each frame in time. A video's patch takes a half from each of two."""
        frames = [*video.source, *video.source[-1:] * (len(video.source) % 2)]
        each = self.processor(frames, return_tensors="pt", **self.image_settings)
        doubled = each["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, self.processor.patch_size**2)
        pixels = doubled[..., 0, :].permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
        grid = each["image_grid_thw"][0] * torch.tensor([len(frames) // 2, 1, 1])
        step = "<|video_pad|>" * (int(grid[1:].prod()) // 4)
        if not self.family.startswith("qwen3"):
            return pixels, grid, step * int(grid[0])
        times = Qwen3VLProcessor._calculate_timestamps(None, list(range(len(video.source))), video.sampling.fps)
        return pixels, grid, "".join(f"<{time:.1f} seconds><|vision_start|>{step}<|vision_end|>" for time in times)

    def generate(self, prompt, **settings):
        inputs = self.inputs(prompt)
        output = self.model.generate(**inputs, do_sample=False, return_dict_in_generate=True, **settings)
        return inputs["input_ids"][0].tolist(), output

    def greedy(self, prompt, max_tokens, **settings):
        """(prompt ids, generated ids, their log-probabilities)"""
        prompt_ids, output = self.generate(prompt, max_new_tokens=max_tokens, output_logits=True, **settings)
        ids = output.sequences[0, len(prompt_ids) :]
        logprobs = torch.cat(output.logits).float().log_softmax(-1).gather(-1, ids[:, None])[:, 0]
        return prompt_ids, ids.tolist(), logprobs.tolist()

    def beams(self, prompt, width, max_tokens, **settings):
        """(generated ids, score) of each beam, best first."""
        prompt_ids, output = self.generate(
            prompt,
            max_new_tokens=max_tokens,
            num_beams=width,
            num_return_sequences=width,
            output_scores=True,
            **settings,
        )
        lengths = (output.beam_indices >= 0).sum(-1).tolist()
        ids = [row[len(prompt_ids) :][:length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
        return list(zip(ids, output.sequences_scores.tolist(), strict=True))

    @torch.no_grad()
    def score(self, prompt, continuation=()):
        """The log-probability of every token but the first, in the prompt and then in the continuation."""
        inputs, extra = self.inputs(prompt), torch.tensor([continuation], dtype=torch.int64)
        for name, more in (
            ("input_ids", extra),
            ("attention_mask", extra * 0 + 1),
            ("mm_token_type_ids", extra.int() * 0),
        ):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], more], dim=1)
        logprobs = self.model(**inputs).logits[0, :-1].float().log_softmax(-1)
        return logprobs.gather(-1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()
