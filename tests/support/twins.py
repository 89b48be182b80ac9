"""Twins: checkpoints with a real family's files and weight names, but small sizes and random weights.

With the usual initialisation and a `rope_theta` of a million, a wrong position moves no log-probability.
Hence a theta of 50, and weights with a standard deviation of 0.08.
"""

import json
import shutil
from functools import reduce
from itertools import count, product
from string import ascii_lowercase

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText

TWINS = ["qwen", "qwen2_5", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "internvl", "idefics"]  # each is a fixture
DENSE_TWINS = [name for name in TWINS if not name.endswith("_moe")]  # which have every tower and every processor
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


def template(opening, closing, image, video=""):
    return (
        "{% for message in messages %}" + opening + "{{ message.role }}\n"
        "{% for part in message.content %}{{ part.text if part.type == 'text' else '"
        + video
        + "' if part.type == 'video' else '"
        + image
        + "' }}{% endfor %}"
        f"{closing}\n"
        "{% endfor %}{% if add_generation_prompt %}" + opening + "assistant\n{% endif %}"
    )


def write_json(folder, name, content):
    (folder / name).write_text(json.dumps(content))


def write_vocabulary(folder, kind, specials, eos, words=0):
    """Only vocab.json and merges.txt, as some real checkpoints have. Returns the special tokens' ids.

    Made-up tokens, which no text is split into, fill the vocabulary up to `words`.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.model.save(str(folder))
    vocabulary = tokenizer.get_vocab()
    if len(vocabulary) < words:
        spellings = ("Ġ" + "".join(letters) for size in count(1) for letters in product(ascii_lowercase, repeat=size))
        while len(vocabulary) < words:
            vocabulary.setdefault(next(spellings), len(vocabulary))
        write_json(folder, "vocab.json", vocabulary)
    ids = {token: len(vocabulary) + index for index, token in enumerate(specials)}
    added = {str(id_): {"content": token, "special": True, "normalized": False} for token, id_ in ids.items()}
    config = {"tokenizer_class": kind, "added_tokens_decoder": added, "eos_token": eos, "pad_token": "<|endoftext|>"}
    write_json(folder, "tokenizer_config.json", config)
    write_json(folder, "generation_config.json", {"eos_token_id": [ids[eos]], "pad_token_id": ids["<|endoftext|>"]})
    return ids


def weight_shapes(folder):
    """The weights of the folder's config, under transformers' names."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return {name: p.shape for name, p in AutoModelForImageTextToText.from_config(config).named_parameters()}


def random_weight(name, shape, deviation, generator):
    is_scale = len(shape) == 1 and (name.endswith("weight") or "lambda" in name)
    return (torch.randn(shape, generator=generator, device=generator.device) * deviation + is_scale).bfloat16()


def write_weights(folder, stored_name=lambda name: name, deviation=0.08):
    """Random bfloat16 weights for the folder's config, in two files with an index."""
    generator = torch.Generator().manual_seed(0)
    files, index = [{}, {}], {}
    for number, (name, shape) in enumerate(weight_shapes(folder).items()):
        files[number % 2][stored_name(name)] = random_weight(name, shape, deviation, generator)
    for number, tensors in enumerate(files, start=1):
        save_file(tensors, folder / (file := f"model-0000{number}-of-00002.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    write_json(folder, "model.safetensors.index.json", {"metadata": {}, "weight_map": index})


def qwen_hub_name(name):
    return name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")


def write_qwen2_vl(folder, deviation=0.08, image=(), stored_name=qwen_hub_name, **changes):
    write_qwen2_vl_settings(folder, image, **changes)
    write_weights(folder, stored_name, deviation)
    return folder


def write_qwen2_vl_settings(folder, image=(), words=0, **changes):
    """All the files but the weights."""
    marks = ["endoftext", "im_start", "im_end", "box_start", "vision_start", "vision_end", "image_pad", "video_pad"]
    ids = write_vocabulary(folder, "Qwen2Tokenizer", [f"<|{mark}|>" for mark in marks], "<|im_end|>", words)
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
    write_json(folder, "config.json", {name: value for name, value in (config | changes).items() if value is not None})
    sizes = {"min_pixels": 3136, "max_pixels": 500_000, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
    write_json(
        folder,
        "preprocessor_config.json",
        sizes | {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]} | dict(image),
    )
    chat = template(
        "<|im_start|>", "<|im_end|>", *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    )
    write_json(folder, "chat_template.json", {"chat_template": chat})


def write_qwen2_5_vl(folder):
    """Windows of 3 by 3 tokens, so that small images have whole and partial ones."""
    vision = {"depth": 3, "hidden_size": 80, "num_heads": 2, "intermediate_size": 107, "out_hidden_size": 96}
    vision |= {"window_size": 84, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    architectures = ["Qwen2_5_VLForConditionalGeneration"]
    return write_qwen2_vl(folder, model_type="qwen2_5_vl", architectures=architectures, vision_config=vision)


QWEN3_ROTARY = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
QWEN3_TEXT = TEXT_SIZES | {"num_hidden_layers": 3, "head_dim": 32, "vocab_size": 320, "rope_scaling": QWEN3_ROTARY}
QWEN3_VISION = {"depth": 3, "hidden_size": 80, "num_heads": 2, "intermediate_size": 100, "out_hidden_size": 96}
QWEN3_VISION |= {"patch_size": 16, "num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]}


def write_qwen3_vl(folder):
    write_qwen3_vl_settings(folder, QWEN3_TEXT, QWEN3_VISION)
    write_weights(folder)
    return folder


def write_qwen3_vl_settings(folder, text, vision, image=(), words=0, model_type="qwen3_vl", **others):
    """All the files but the weights."""
    changes = dict.fromkeys([*TEXT_SIZES, "vocab_size", "rope_scaling"]) | {
        "text_config": text,
        "vision_config": vision,
    }
    changes |= {"model_type": model_type, "architectures": None} | others
    write_qwen2_vl_settings(folder, {"patch_size": 16} | dict(image), words, **changes)
    write_json(folder, "video_preprocessor_config.json", {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}})


INTERNVL_VISION = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_internvl_hf(folder, decoder="qwen2", sizes=(), **vision):
    """InternVL in the layout of transformers, which is the oracle for the original layout too."""
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"]
    if not (folder / "tokenizer_config.json").exists():
        write_vocabulary(folder, "Qwen2Tokenizer", marks, eos="<|im_end|>")
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    ids = {token["content"]: int(id_) for id_, token in added.items()}
    text = TEXT_SIZES | {"model_type": decoder, "vocab_size": max(ids.values()) + 1, "tie_word_embeddings": False}
    vision = INTERNVL_VISION | {"image_size": 56, "patch_size": 7, "attention_bias": True} | vision
    config = {"model_type": "internvl", "torch_dtype": "bfloat16", "tie_word_embeddings": False}
    config |= {"image_token_id": ids["<IMG_CONTEXT>"], "text_config": text | dict(sizes), "vision_config": vision}
    write_json(folder, "config.json", config)
    image = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "max_patches": 12}
    write_json(
        folder, "preprocessor_config.json", image | {"size": dict.fromkeys(["height", "width"], vision["image_size"])}
    )
    (folder / "chat_template.jinja").write_text(template("<|im_start|>", "<|im_end|>", "<IMG_CONTEXT>\n"))
    write_weights(folder)
    return folder


def original_internvl_weights(tensors):
    """Renamed as the model's authors store them."""
    renames = [
        ("model.vision_tower", "vision_model"),
        ("encoder.layer.", "encoder.layers."),
        ("cls_token", "class_embedding"),
        ("position_embeddings", "position_embedding"),
        ("patch_embeddings.projection", "patch_embedding"),
        ("lambda_", "ls"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
        ("attention.projection_layer", "attn.proj"),
        ("attention.q_proj", "attn.qkv"),
        ("model.multi_modal_projector.layer_norm", "mlp1.0"),
        ("model.multi_modal_projector.linear_1", "mlp1.1"),
        ("model.multi_modal_projector.linear_2", "mlp1.3"),
        ("model.language_model", "language_model.model"),
        ("lm_head", "language_model.lm_head"),
    ]
    original = {}
    for name, tensor in tensors.items():
        if ".attention.q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if ".attention.k_proj" not in name and ".attention.v_proj" not in name:
            original[reduce(lambda name, pair: name.replace(*pair), renames, name)] = tensor
    return original


def write_internvl(folder, **vision):
    """The original layout, with the same model for transformers in `oracle/`. Tokenizer files that are there stay."""
    (folder / "oracle").mkdir()
    for file in folder.glob("*.*"):
        shutil.copy(file, folder / "oracle")
    theirs = write_internvl_hf(folder / "oracle", **vision)
    for name in "vocab.json", "merges.txt", "tokenizer_config.json", "generation_config.json":
        shutil.copy(theirs / name, folder)
    hf = json.loads((theirs / "config.json").read_text())
    vision = hf["vision_config"] | {"qkv_bias": hf["vision_config"].pop("attention_bias")}
    config = {"model_type": "internvl_chat", "architectures": ["InternVLChatModel"], "template": "Hermes-2"}
    config |= {"max_dynamic_patch": 12, "torch_dtype": "bfloat16", "image_token_id": hf["image_token_id"]}
    config |= {"llm_config": hf["text_config"] | {"tie_word_embeddings": True}, "vision_config": vision}  # a trap
    write_json(folder, "config.json", config)
    image = json.loads((theirs / "preprocessor_config.json").read_text())
    write_json(folder, "preprocessor_config.json", image | {"size": 448, "do_center_crop": True})
    tensors = {name: tensor for file in theirs.glob("*.safetensors") for name, tensor in load_file(file).items()}
    save_file(original_internvl_weights(tensors), folder / "model.safetensors")
    system = "<|im_start|>system\n你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。<|im_end|>"  # noqa: E501, RUF001
    (theirs / "chat_template.jinja").write_text(
        system + template("<|im_start|>", "<|im_end|>", "<image>\n").replace("|>\n{%", "|>{%")
    )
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
