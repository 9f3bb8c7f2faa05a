"""Tiny vision-language models with their processors, and conversations that have no image, one or several."""

import random

import numpy as np
import transformers
from PIL import Image

from tests.support import tasks
from tests.support.models import SHAPE, build
from tests.support.text import prose

FAMILIES = ("idefics3", "gemma3", "llava", "llava_onevision", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<boi>", "<eoi>", "<soft>"]
TOKENS += ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEXT = SHAPE | tasks.IDS | {"vocab_size": 262 + len(TOKENS), "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
TILES = {"image_grid_pinpoints": [[16, 16], [16, 32], [32, 16]]}
QWEN_TOWERS = {
    "qwen2_vl": {"embed_dim": 16},
    "qwen2_5_vl": {"intermediate_size": 32, "out_hidden_size": 16, "window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": {"intermediate_size": 32, "out_hidden_size": 16, "deepstack_visual_indexes": [0]},
}


def template(image, start="{{ bos_token }}"):
    """Like LLaVA's, it takes only lists of parts."""
    parts = "{% for p in m.content %}{{ '" + image + "' if p.type == 'image' else p.text }}{% endfor %}"
    return tasks.TURNS.replace("{{ m.content }}", parts).replace("{{ bos_token }}", start)


class Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    """Without the video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        self.image_token = "<|image_pad|>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


class LlavaOnevisionProcessor(transformers.LlavaOnevisionProcessor):
    """Without the video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template=None):
        self.image_token = "<image>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self.num_image_tokens = 16
        self.vision_feature_select_strategy = "full"
        self.vision_aspect_ratio = "anyres_max_9"
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def processor(family):
    roles = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"} if family == "gemma3" else {}
    tokenizer = tasks.tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer._set_model_specific_special_tokens(roles)
    if family == "idefics3":  # It cuts an image into tiles, whose number depends on the shape.
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, tokenizer, 4, template("<image>"))
    if family == "gemma3":  # An image's tokens see one another in both directions.
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, tokenizer, template("<boi>"), 4)
    if family == "llava":  # The tokenizer adds BOS, and the template does not.
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        options = {"chat_template": template("<image>", start=""), "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", **options)
    if family == "llava_onevision":  # It cuts an image into tiles only if the row has no other.
        images = transformers.LlavaOnevisionImageProcessorPil(size={"height": 16, "width": 16}, **TILES)
        return LlavaOnevisionProcessor(images, tokenizer, template("<image>"))
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    return Qwen2VLProcessor(images, tokenizer, template("<|vision_start|><|image_pad|><|vision_end|>"))


def model(family):
    ids = {token: number for number, token in enumerate(TOKENS, 262)}
    text = dict(TEXT)
    if family == "idefics3":
        options = {"vision_config": VISION, "image_token_id": ids["<image>"], "scale_factor": 2}
        options |= {"pad_token_id": text["pad_token_id"]}
    elif family == "gemma3":
        text |= {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
        options = {"vision_config": VISION, "image_token_index": ids["<soft>"], "mm_tokens_per_image": 4}
    elif family == "llava":
        options = {"vision_config": VISION, "image_token_index": ids["<image>"]}
    elif family == "llava_onevision":
        vision = VISION | {"vision_use_head": False}
        options = {"vision_config": vision, "image_token_index": ids["<image>"]} | TILES
    else:  # An image's tokens have positions in three dimensions.
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
        vision = {"depth": 2, "hidden_size": 16, "num_heads": 2, "patch_size": 4} | QWEN_TOWERS[family]
        text |= {"head_dim": 8}
        options = {"vision_config": vision | {"initializer_range": 0.2}, "image_token_id": ids["<|image_pad|>"]}
    config = transformers.AutoConfig.for_model(family, text_config=text, **options)
    made = build(transformers.AutoModelForImageTextToText.from_config, config)
    if family == "gemma3":  # Its projector starts at zero, which would hide the images.
        made.model.multi_modal_projector.mm_input_projection_weight.data.copy_(made.lm_head.weight.data[:16])
    return made


def conversations(folder, counts, seed=0):
    """A record for each of `counts`, with that many images. With three, the last comes in a second turn."""
    draw = random.Random(seed)
    records = []
    for number, count in enumerate(counts):
        names = [f"{seed}-{number}-{place}.png" for place in range(count)]
        for name in names:
            shape = draw.choice([12, 24, 40]), draw.choice([12, 24, 40]), 3
            pixels = np.random.default_rng(draw.getrandbits(32)).integers(0, 256, shape, dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name)
        messages = []
        for shown in [2, 1] if count == 3 else [count]:
            parts = [{"type": "image"}] * shown
            parts.insert(draw.randint(0, shown), {"type": "text", "text": prose(2, draw.random())})
            reply = [{"type": "text", "text": prose(draw.randint(1, 3), draw.random())}]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
        records.append({"messages": messages} | ({"images": names} if names else {}))
    return records


def workplace(family, folder, train=(0, 1, 3, 0, 2, 1), valid=(0, 1, 3, 2)):
    """Settings, as a dict, for a short run on files in `folder`."""
    model(family).save_pretrained(folder / "base")
    processor(family).save_pretrained(folder / "base")
    return {
        "model": folder / "base",
        "data": tasks.write_jsonl(folder / "train.jsonl", conversations(folder, train)),
        "eval_data": tasks.write_jsonl(folder / "valid.jsonl", conversations(folder, valid, seed=1)),
        "output_dir": folder / "run",
        "precision": "fp32",
        "learning_rate": 3e-3,
        "steps": 2,
        "batch_size": len(train),
        "micro_batch_size": 3,
        "log_every": 1,
        "max_length": 512,
        "max_new_tokens": 6,
        "samples": 1,
    }
