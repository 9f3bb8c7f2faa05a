"""Turning documents into tokens, in memory or in a memory-mapped cache, and training a tokenizer on them."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from toolkit.base import atomic
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.base.fingerprint import fingerprint
from toolkit.base.progress_bar import ProgressBar
from toolkit.data.cache import cached
from toolkit.data.corpus import Corpus, Document, content_hash

CHUNK = 1_000_000  # A longer text is tokenised in chunks of at most this many characters.
CONTEXT = 1000
# A token surely ends before the space after a word and, failing that, between a letter and a symbol.
SEAMS = (re.compile(r"(?<=\w)(?= \S)"), re.compile(r"(?<=\w)(?=[^\w\'])"))
CHARACTERS_PER_CALL = 2_000_000  # This keeps every core busy. The tokenizer needs some 100 bytes for each.
MOST_CHARACTERS = 500_000_000  # A BPE's merges have long settled by then.
END = "<|endoftext|>"
CAUSAL_TOKENS = {"bos_token": END, "eos_token": END}
MASKED_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
# This matches a word, up to three digits or a run of symbols, each with the space before it, or other whitespace.
WORDS = r" ?[\p{L}\p{M}]+| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


def pretruncate(text: str, tokenizer: Any, max_length: int, side: str | None = None) -> str:
    """Return the text without a part that truncation would cut off anyway, on `side` or else the tokenizer's side.

    A tokenizer needs some 200 bytes for each character, so it should never get the whole of a very long text.
    """
    size = 50 * max_length + 10 * CONTEXT
    while size < len(text):
        kept = text[-size:] if (side or tokenizer.truncation_side) == "left" else text[:size]
        if size > CHUNK or len(tokenizer(kept, verbose=False)["input_ids"]) > max_length + 100:
            return kept
        size *= 4
    return text


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > CHUNK:
        seams = (seam.search(text, start + CHUNK // 2, start + CHUNK) for seam in SEAMS)
        end = next((found.start() for found in seams if found), start + CHUNK)
        yield text[start:end]
        start = end
    yield text[start:]


def ids_by_chunk(text: str, encode: Callable[[list[str]], list[list[int]]]) -> Iterator[list[int]]:
    """Yield a long text's ids in chunks. Each chunk is encoded after the end of the last, so the ids are unchanged."""
    context = ""
    for chunk in _chunks(text):
        before, ids = encode([context, context + chunk])
        yield ids[len(before) :] if ids[: len(before)] == before else encode([chunk])[0]
        context = chunk[-CONTEXT:]


@dataclass
class Tokens:
    """Document i is `ids[offsets[i]:offsets[i + 1]]`, and its text had `sizes[i]` bytes of UTF-8."""

    ids: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.ids, self.offsets)


def join(parts: Sequence[Tokens]) -> Tokens:
    """Return the documents of all the parts, in order."""
    ids = np.concatenate([part.ids for part in parts])
    lengths = np.concatenate([np.diff(part.offsets) for part in parts])
    sizes = np.concatenate([part.sizes for part in parts])
    return Tokens(ids, np.append(0, lengths.cumsum()), sizes)


class CachedTokens(Tokens):
    """Tokens that are memory-mapped from a folder of the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = json.loads((folder / "info.json").read_text(encoding="utf-8"))
        self.ids = np.memmap(folder / "ids.bin", self.info["dtype"], "r")
        self.offsets = np.memmap(folder / "offsets.bin", "<i8", "r")
        self.sizes = np.memmap(folder / "sizes.bin", "<i8", "r")
        self.fingerprint = self.info["fingerprint"]

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedTokens, (self.folder,)  # A loader's worker maps the files, and is not sent a copy.


class Splitter:
    """Each text becomes BOS, its tokens and EOS or, if `masked`, CLS, its tokens and SEP.

    A special token spelled out in the text stays text. Ready ids are taken as they are, except that an encoder's
    get CLS and SEP where they lack them.
    """

    def __init__(self, tokenizer: Any, masked: bool) -> None:
        self.tokenizer = tokenizer
        self.masked = masked
        vocabulary = tokenizer.get_vocab()
        self.start = _first_token(tokenizer, ["cls", "bos"] if masked else ["bos", "eos", "cls"])
        self.end = _first_token(tokenizer, ["sep", "eos"] if masked else ["eos", "sep"])
        self.largest = max(vocabulary.values())
        self.dtype = "<u2" if self.largest < 2**16 else "<u4"
        self.key = fingerprint(splitting_rules(tokenizer), vocabulary, self.start, self.end, masked)

    def split(self, documents: Iterable[Document], events: Counter[str]) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each document's ids, and the number of bytes in its text."""
        for batch in batches(documents, CHARACTERS_PER_CALL):
            texts = [text for text, _ in batch if isinstance(text, str) and len(text) <= CHUNK]
            encoded = iter(self._encode(texts))
            for content, where in batch:
                if isinstance(content, str):
                    chunks = [next(encoded)] if len(content) <= CHUNK else ids_by_chunk(content, self._encode)
                    ids = [self.start, *chain.from_iterable(chunks), self.end]
                    size = len(content.encode())
                else:
                    ids, size = self._ready(list(content), where)
                if ids == [self.start, self.end]:
                    events["documents dropped because they have no tokens"] += 1
                else:
                    yield np.array(ids, self.dtype), size

    def part(self, documents: Iterable[Document], events: Counter[str]) -> Tokens:
        """Return the tokens of a part of a corpus, in memory."""
        found = list(self.split(documents, events))
        ids = np.concatenate([np.empty(0, self.dtype), *(ids for ids, _ in found)])
        offsets = np.cumsum([0, *(len(ids) for ids, _ in found)])
        return Tokens(ids, offsets, np.array([size for _, size in found], np.int64))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return [self.tokenizer.encode(text, **options) for text in texts]
        # The tokenizer's own call also makes a string and offsets for each token, which fragment the heap.
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _ready(self, ids: list[int], where: str) -> tuple[list[int], int]:
        if not 0 <= min(ids) <= max(ids) <= self.largest:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise ToolkitError(f"{where}: token id {wrong} is outside 0 to {self.largest}. Check --tokenizer.")
        predicted = ids if self.masked else ids[1:]  # Bytes that cost no bits would flatter the score.
        size = len(self.tokenizer.decode(predicted, skip_special_tokens=True).encode())
        if self.masked:
            return [self.start] * (ids[0] != self.start) + ids + [self.end] * (ids[-1] != self.end), size
        return ids, size


def tokenize(corpus: Corpus, tokenizer: Any, *, masked: bool = False) -> CachedTokens:
    """Tokenise a corpus from `load_corpora`, for `CausalRows` or, if `masked`, for `MaskedRows`.

    The tokens are cached on disk. For a streamed corpus, only a sample is tokenised.
    """
    splitter = Splitter(tokenizer, masked)

    def build(folder: Path) -> None:
        events: Counter[str] = Counter()
        digest = xxhash.xxh3_128()
        offsets = array("q", [0])
        sizes = array("q")
        bar = ProgressBar(f"Tokenising {corpus.name}: tokens", "token")
        with closing(bar), (folder / "ids.bin").open("wb") as file:
            for ids, size in splitter.split(corpus.read(events), events):
                offsets.append(offsets[-1] + len(ids))
                sizes.append(size)
                file.write(ids.tobytes())
                digest.update(ids.tobytes() + offsets[-1].to_bytes(8, "little"))
                bar.advance(len(ids))
            bar.advance(0, f"in {len(sizes):,} document{'s' * (len(sizes) != 1)}", always=True)
        if not sizes:
            raise ToolkitError(f"{corpus.name} holds no text.")
        (folder / "offsets.bin").write_bytes(offsets)
        (folder / "sizes.bin").write_bytes(sizes)
        info = {"dtype": splitter.dtype, "fingerprint": digest.hexdigest(), "events": events}
        atomic.write_json(folder / "info.json", info)

    result = CachedTokens(cached(corpus.cache, "tokens", fingerprint(corpus.key, splitter.key), build))
    for event, count in result.info["events"].items():
        note(f"{corpus.name}: {event}: {count:,}.")
    return result


def _first_token(tokenizer: Any, roles: list[str]) -> int:
    for role in roles:
        if (token := getattr(tokenizer, f"{role}_token_id")) is not None:
            return token
    raise ToolkitError(f"The tokenizer has no {' or '.join(roles)} token to mark documents with. Use another.")


def splitting_rules(tokenizer: Any) -> Any:
    """Return what decides how the tokenizer splits text, beside its vocabulary."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return type(tokenizer).__name__, tokenizer.name_or_path
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    return json.dumps([description[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")])


def batches(documents: Iterable[Document], characters: int) -> Iterator[list[Document]]:
    """Yield lists of documents, each ending with the document that brings it to `characters`."""
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.content)
        if size >= characters:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def train_bpe(corpus: Corpus, vocab_size: int, *, masked: bool = False) -> Any:
    """Train a byte-level BPE tokenizer on a corpus. If `masked`, it has the special tokens of a masked model."""
    from transformers import PreTrainedTokenizerFast  # This import is slow.

    special = MASKED_TOKENS if masked else CAUSAL_TOKENS
    names = list(dict.fromkeys(special.values()))
    if vocab_size < 256 + len(names):
        raise ToolkitError(f"--vocab-size must be at least {256 + len(names)}: every byte, and the special tokens.")

    def texts() -> Iterator[str]:
        """Yield the corpus, or a share of about `MOST_CHARACTERS` that is chosen by content."""
        size = sum(len(document.content) for document in corpus.read(Counter()))
        if not size:
            raise ToolkitError(f"{corpus.name} holds no text.")
        for document in corpus.read(Counter()):
            if not isinstance(document.content, str):
                raise ToolkitError(f"{document.where} holds token ids. Name their tokenizer with --tokenizer.")
            if content_hash(document) % 2**32 < MOST_CHARACTERS / size * 2**32:
                yield from _chunks(document.content)

    def build(folder: Path) -> None:
        say(f"Training a tokenizer of {vocab_size:,} tokens on {corpus.name}")
        tokenizer = Tokenizer(models.BPE())
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=names,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=64,
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts(), trainer)
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]" if masked else f"{END} $A",
            pair="[CLS] $A [SEP] $B [SEP]" if masked else f"{END} $A {END} $B",
            special_tokens=[(name, index) for index, name in enumerate(names)],
        )
        tokenizer.save(str(folder / "tokenizer.json"))

    folder = cached(corpus.cache, "bpe", fingerprint(corpus.key, vocab_size, masked), build)
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **special)
