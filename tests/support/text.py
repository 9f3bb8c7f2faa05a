"""Made-up text, corpora that live in memory, and a tokenizer whose ids can be worked out by hand."""

import random

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from toolkit.data.corpus import Corpus, Document

SYLLABLES = ["ka", "lo", "mi", "ren", "tu", "sha", "é", "or", "in", "de", "7", "ü", "qua", "z"]
BOS, EOS, PAD, MASK = 256, 257, 258, 259


def prose(words, seed=0):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(SYLLABLES, k=draw.randint(1, 4))) for _ in range(words)) + "."


def corpus_of(contents, cache):
    """Each of `contents` is a document: text, or a list of ids."""
    documents = [Document(content, f"document {number}") for number, content in enumerate(contents, 1)]
    return Corpus("sample", repr(contents), cache, lambda events: iter(documents))


def byte_tokenizer(size=260, **roles):
    """A text's ids are its bytes of UTF-8. Then come BOS, EOS, PAD, MASK, and unused tokens up to `size`."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", "<pad>", "<mask>"]
    names += [f"<unused{number}>" for number in range(len(names), size)]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"} | roles
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
