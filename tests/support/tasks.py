"""Tiny pretrained models in folders, and made-up records, for each fine-tuning recipe."""

import json
import random
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from tokenizers import processors

import toolkit as tk
from recipes import classify, distill, embed, finetune, grpo, images, preference, reward, seq2seq, tag
from tests.support.models import SHAPE, build
from tests.support.text import BOS, EOS, PAD, byte_tokenizer, prose

INPUTS = Path(__file__).parents[1] / "inputs"  # small made-up files, in the shapes that people save
RECIPES = {
    module.__name__.rpartition(".")[2]: module for module in (finetune, classify, tag, seq2seq, preference, embed)
}
EVERY_RECIPE = RECIPES | {"distill": distill, "grpo": grpo, "images": images, "reward": reward}
KINDS = {"classify": "SequenceClassification", "tag": "TokenClassification", "seq2seq": "Seq2SeqLM"}
# No generation markers, and a newline after the end of each turn.
TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
REWARDS = """
def letters(prompt, completion, letter):
    return completion.count(letter)


def low(prompt, completion, **columns):
    return sum(character < "a" for character in completion) / 4
"""
IDS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD, "vocab_size": 262}


def tokenizer(single="<s> $A", pair="<s> $A </s> $B:1 </s>:1", template=None, **roles):
    """Ids are bytes of UTF-8, with `<turn>` as 260 and `<end>` as 261."""
    made = byte_tokenizer(**roles)
    made.add_tokens(["<turn>", "<end>"], special_tokens=True)
    special = [("<s>", BOS), ("</s>", EOS)]
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    made.chat_template = template
    return made


def chat_tokenizer(template=TURNS):
    return tokenizer(template=template, pad_token="</s>")


def decoder(**options):
    config = transformers.LlamaConfig(**SHAPE | IDS | {"pad_token_id": None} | options)
    return build(transformers.LlamaForCausalLM, config)


def writer(**options):
    """A decoder whose samples are mostly ASCII, since other bytes seldom make text."""
    model = decoder(**options)
    model.model.embed_tokens.weight.data[:, 0] = 1.0
    model.lm_head.weight.data[:, 0] = torch.tensor([1.0 if 32 < token < 127 else -1.0 for token in range(262)])
    return model


def encoder(cls=transformers.DistilBertForMaskedLM, **options):
    shape = {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2}
    return build(cls, transformers.DistilBertConfig(**shape | IDS | options))


def encoder_decoder():
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD}
    return build(transformers.T5ForConditionalGeneration, transformers.T5Config(**shape | IDS))


def convnet():
    """With batch norm."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    return build(transformers.ResNetModel, config)


def write_images(folder, count, seed=0):
    """Noise with a tint, of uneven sizes, in a folder for each tint."""
    draw = np.random.default_rng(seed)
    for number in range(count):
        pixels = draw.integers(0, 128, (draw.integers(16, 32), draw.integers(16, 32), 3), dtype=np.uint8)
        pixels[..., number % 3] += 100
        path = folder / ["red", "green", "blue"][number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def save_model(name, folder, model=None):
    """The folder, holding a model and tokenizer that suit the recipe `name`."""
    if name in ("classify", "tag", "embed"):
        parts = model or encoder(), tokenizer("<s> $A </s>")
    elif name == "images":
        parts = model or convnet(), transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16})
    elif name == "seq2seq":
        parts = model or encoder_decoder(), tokenizer("$A </s>")
    else:
        parts = model or decoder(), chat_tokenizer()
    for part in parts:
        part.save_pretrained(folder)
    return folder


def records(name, count, seed=0):
    """Of uneven length."""
    draw = random.Random(seed)

    def text(most=4):
        return prose(draw.randint(1, most), draw.random())

    def record(number):
        if name in ("finetune", "distill"):
            roles = ["user", "assistant"] * draw.randint(1, 2)
            return {"messages": [{"role": role, "content": text(2)} for role in roles]}
        if name == "grpo":
            return {"question": text(2), "letter": "aeiou"[number % 5]}
        if name == "classify":
            return {"text": text(), "label": ["no", "maybe", "yes"][number % 3]}
        if name == "tag":
            words = f"{text(8)} {text(1)}".split()
            return {"tokens": words, "tags": [["O", "B-X", "I-X"][len(word) % 3] for word in words]}
        if name == "seq2seq":
            return {"source": text(), "target": text(3)}
        if name == "embed":
            return {"anchor": text(), "positive": text(), "negatives": [text() for _ in range(number % 3)]}
        return {"prompt": text(), "chosen": text(), "rejected": text() + "!"}

    return [record(number) for number in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def workplace(name, folder):
    """Settings, as a dict, for a short run of the recipe on files in `folder`."""
    values = {"model": save_model(name, folder / "base"), "precision": "fp32", "learning_rate": 3e-3, "log_every": 1}
    if name == "images":
        values |= {"data": write_images(folder / "train", 17), "eval_data": write_images(folder / "valid", 7, seed=1)}
    else:
        values |= {"data": write_jsonl(folder / "train.jsonl", records(name, 17))}
        values |= {"eval_data": write_jsonl(folder / "valid.jsonl", records(name, 7, seed=1))}
    if name == "distill":
        teacher = save_model(name, folder / "teacher", decoder(hidden_size=32, initializer_range=0.4))
        values |= {"teacher": teacher, "max_new_tokens": 8, "samples": 1}
    if name == "grpo":
        save_model(name, folder / "base", writer())
        (folder / "rewards.py").write_text(REWARDS)
        values |= {"reward": [f"{folder}/rewards.py:{function}" for function in ("letters", "low")]}
        values |= {"max_new_tokens": 6, "group_size": 3, "generation_batch_size": 4, "samples": 1}
    values |= {"steps": 6, "batch_size": 5, "micro_batch_size": 2, "output_dir": folder / "run"}
    own = {"finetune": {"max_new_tokens": 8, "samples": 1}, "seq2seq": {"max_new_tokens": 8}, "tag": {"max_length": 32}}
    return values | own.get(name, {})


def run(name, values, **changes):
    return EVERY_RECIPE[name].main(EVERY_RECIPE[name].Settings(**values | changes))


def encode(kind, tokenizer, data, known=None, **changes):
    """The encoder, and the examples that it makes of `data`: a file, or a list of records."""
    classes = {tk.ReplyEncoder: tk.ReplySettings, tk.PreferenceEncoder: tk.PreferenceSettings}
    classes |= {tk.ClassificationEncoder: tk.ClassifySettings, tk.TaggingEncoder: tk.TagSettings}
    settings = classes.get(kind, tk.Seq2SeqSettings)(
        **{"data": data, "max_length": 512, "allow_overlap": True} | changes
    )
    made = kind(tokenizer, settings, *([known] if known else []))
    if not settings.eval_data:
        settings.data, settings.eval_data, settings.preview = [], settings.data, True  # holds nothing out
    train, valid = tk.load_examples(made)
    return made, list(valid[""]) if train is None else (list(train), list(valid[""]))


def load(name, folder):
    """With plain transformers or peft, under a seed that the run did not use."""
    torch.manual_seed(99)
    if name == "embed":
        is_adapter = (folder / "adapter_config.json").exists()
        return (peft.AutoPeftModelForFeatureExtraction if is_adapter else transformers.AutoModel).from_pretrained(
            folder
        )
    kind = KINDS.get(name, "CausalLM")
    if not (folder / "adapter_config.json").exists():
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    labels = transformers.AutoConfig.from_pretrained(folder, subfolder="config").id2label
    return getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(folder, id2label=labels)


def logits(name, model, ids=(256, 104, 105, 33, 257)):
    ids = torch.tensor([ids])
    with torch.no_grad():
        return model.eval()(input_ids=ids, **({"decoder_input_ids": ids} if name == "seq2seq" else {}))[0]
