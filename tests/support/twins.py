"""Twins: checkpoints with a real family's files and weight names, but small sizes and random weights.

With the usual initialisation and a `rope_theta` of a million, a wrong position moves no log-probability.
Hence a theta of 50, and weights with a standard deviation of 0.08.
"""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText

CORPUS = ["What is in the picture? Describe these images.\n\nThe user and the assistant tell a long story."] * 2
TEXT_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 50.0,
}


def template(opening, closing, image):
    return (
        "{% for message in messages %}" + opening + "{{ message.role }}\n"
        "{% for part in message.content %}{{ part.text if part.type == 'text' else '" + image + "' }}{% endfor %}"
        f"{closing}\n"
        "{% endfor %}{% if add_generation_prompt %}" + opening + "assistant\n{% endif %}"
    )


def write_json(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def write_vocabulary(folder, kind, specials, eos):
    """Only vocab.json and merges.txt, as some real checkpoints have. Returns the special tokens' ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.model.save(str(folder))
    ids = {token: tokenizer.get_vocab_size() + index for index, token in enumerate(specials)}
    added = {str(id_): {"content": token, "special": True, "normalized": False} for token, id_ in ids.items()}
    config = {"tokenizer_class": kind, "added_tokens_decoder": added, "eos_token": eos, "pad_token": "<|endoftext|>"}
    write_json(folder, "tokenizer_config.json", config)
    write_json(folder, "generation_config.json", {"eos_token_id": [ids[eos]], "pad_token_id": ids["<|endoftext|>"]})
    return ids


def write_weights(folder, stored_name=lambda name: name, deviation=0.08):
    """Random bfloat16 weights for the folder's config, in two files with an index."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForImageTextToText.from_config(config).named_parameters()}
    generator = torch.Generator().manual_seed(0)
    files, index = [{}, {}], {}
    for number, (name, shape) in enumerate(shapes.items()):
        is_scale = len(shape) == 1 and name.endswith("weight")
        files[number % 2][stored_name(name)] = (
            torch.randn(shape, generator=generator) * deviation + is_scale
        ).bfloat16()
    for number, tensors in enumerate(files, start=1):
        save_file(tensors, folder / (file := f"model-0000{number}-of-00002.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    write_json(folder, "model.safetensors.index.json", {"metadata": {}, "weight_map": index})


def qwen_hub_name(name):
    return name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")


def write_qwen2_vl(folder, deviation=0.08, **changes):
    marks = ["endoftext", "im_start", "im_end", "box_start", "vision_start", "vision_end", "image_pad", "video_pad"]
    ids = write_vocabulary(folder, "Qwen2Tokenizer", [f"<|{mark}|>" for mark in marks], eos="<|im_end|>")
    config = TEXT_SIZES | {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "torch_dtype": "bfloat16",
        "vocab_size": max(ids.values()) + 6,  # the real ones too have more rows than tokens
        "tie_word_embeddings": False,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 5, 5]},
        "vision_config": {"depth": 2, "embed_dim": 80, "num_heads": 2, "mlp_ratio": 2, "hidden_size": 96},
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
    }
    write_json(folder, "config.json", config | changes)
    sizes = {"min_pixels": 3136, "max_pixels": 500_000, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
    write_json(
        folder, "preprocessor_config.json", sizes | {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    )
    chat = template("<|im_start|>", "<|im_end|>", "<|vision_start|><|image_pad|><|vision_end|>")
    write_json(folder, "chat_template.json", {"chat_template": chat})
    write_weights(folder, qwen_hub_name, deviation)
    return folder


def write_idefics3(folder):
    """With what the real SmolVLM-256M lacks: Llama 3's rotary scaling, attention biases, and odd sizes."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = ["<|endoftext|>", "<|im_start|>", "<global-img>", *grid, "<fake_token_around_image>", "<image>"]
    ids = write_vocabulary(folder, "GPT2Tokenizer", [*specials, "<end_of_utterance>"], eos="<end_of_utterance>")
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    text = TEXT_SIZES | {
        "model_type": "llama",
        "vocab_size": max(ids.values()) + 1,
        "pad_token_id": None,
        "attention_bias": True,
        "intermediate_size": 135,
    }
    vision = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "torch_dtype": "bfloat16",
        "image_token_id": ids["<image>"],
        "pad_token_id": ids["<|endoftext|>"],
        "scale_factor": 3,
        "text_config": text | {"rope_scaling": scaling | {"rope_type": "llama3"}},
        "vision_config": vision | {"image_size": 54, "patch_size": 2},
    }
    write_json(folder, "config.json", config)
    sizes = {"size": {"longest_edge": 108}, "max_image_size": {"longest_edge": 54}, "resample": 1}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(folder, "preprocessor_config.json", sizes | colours | {"image_processor_type": "Idefics3ImageProcessor"})
    write_json(folder, "processor_config.json", {"image_seq_len": 81, "processor_class": "Idefics3Processor"})
    (folder / "chat_template.jinja").write_text(template("<|im_start|>", "<end_of_utterance>", "<image>"))
    write_weights(folder)
    return folder
