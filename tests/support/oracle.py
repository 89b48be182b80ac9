"""transformers' answers, reached without any of Trifocal's code."""

import json
from functools import cached_property

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil


class Oracle:
    def __init__(self, folder, dtype=torch.float32, **image_settings):
        self.folder, self.dtype, self.image_settings = folder, dtype, image_settings
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.is_qwen = json.loads((folder / "config.json").read_text())["model_type"] == "qwen2_vl"

    @cached_property
    def model(self):
        return AutoModelForImageTextToText.from_pretrained(self.folder, dtype=self.dtype).eval()

    @cached_property
    def processor(self):
        # Qwen2VLProcessor needs torchvision, so for that family `inputs` does its little work by hand.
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
        text, images = (
            self.chat_text(prompt.messages) if hasattr(prompt, "messages") else prompt.text,
            list(prompt.images),
        )
        if not images:
            return dict(self.tokenizer(text, return_tensors="pt"))
        if not self.is_qwen:
            return dict(self.processor(text=text, images=[images], return_tensors="pt", **self.image_settings))
        pixels = self.processor(images, return_tensors="pt", **self.image_settings)
        first, *rest = text.split("<|image_pad|>")
        pads = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"]]
        tokens = self.tokenizer(first + "".join(map("".join, zip(pads, rest, strict=True))), return_tensors="pt")
        is_image = tokens["input_ids"] == self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        return {**tokens, **pixels, "mm_token_type_ids": is_image.int()}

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
