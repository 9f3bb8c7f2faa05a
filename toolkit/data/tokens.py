"""A corpus, tokenised once into a memory-mapped file."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from toolkit import atomic
from toolkit.console import ProgressBar, note
from toolkit.data.cache import cached
from toolkit.data.corpus import Corpus
from toolkit.data.documents import Document
from toolkit.errors import ToolkitError
from toolkit.fingerprint import fingerprint

CHARACTERS_PER_CALL = 2_000_000  # enough to busy every core; the tokenizer needs some 100 bytes for each


class Tokens:
    """Document i is `ids[offsets[i]:offsets[i + 1]]`, and its text had `sizes[i]` bytes of UTF-8."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = json.loads((folder / "info.json").read_text(encoding="utf-8"))
        self.ids = np.memmap(folder / "ids.bin", self.info["dtype"], "r", shape=self.info["tokens"])
        self.offsets = np.memmap(folder / "offsets.bin", "<i8", "r", shape=self.info["documents"] + 1)
        self.sizes = np.memmap(folder / "sizes.bin", "<i8", "r", shape=self.info["documents"])
        self.fingerprint: str = self.info["fingerprint"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.folder,)  # a loader's worker maps the files; it is not sent a copy


def tokenize(corpus: Corpus, tokenizer: Any, *, masked: bool = False) -> Tokens:
    """Each text becomes BOS, its tokens and EOS or, if `masked`, CLS, its tokens and SEP.

    A special token spelled out in the text stays text. Ready ids are taken as they are, except that an encoder's
    get CLS and SEP where they lack them.
    """
    start, end = _edges(tokenizer, masked)
    vocabulary = tokenizer.get_vocab()
    largest = max(vocabulary.values())
    dtype = "<u2" if largest < 2**16 else "<u4"

    def encode(documents: list[Document]) -> Iterator[tuple[list[int], int]]:
        texts = [document.content for document in documents if isinstance(document.content, str)]
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        encoded = iter(tokenizer(texts, verbose=False, **options)["input_ids"] if texts else [])
        for content, where in documents:
            if isinstance(content, str):
                yield [start, *next(encoded), end], len(content.encode())
                continue
            if not 0 <= min(content) <= max(content) <= largest:
                wrong = min(content) if min(content) < 0 else max(content)
                raise ToolkitError(
                    f"{where}: token id {wrong} is outside 0 to {largest}. Is --tokenizer the right one?"
                )
            predicted = content if masked else content[1:]  # bytes that cost no bits would flatter the score
            size = len(tokenizer.decode(predicted, skip_special_tokens=True).encode())
            if masked:
                content = [start] * (content[0] != start) + content + [end] * (content[-1] != end)
            yield content, size

    def build(folder: Path) -> None:
        events: Counter[str] = Counter()
        digest, tokens, documents = xxhash.xxh3_128(), 0, 0
        with (
            closing(ProgressBar(f"Tokenising {corpus.name}: tokens", "token")) as progress,
            (folder / "ids.bin").open("wb") as ids_file,
            (folder / "offsets.bin").open("wb") as offsets_file,
            (folder / "sizes.bin").open("wb") as sizes_file,
        ):
            offsets_file.write(bytes(8))
            for batch in _batches(corpus.read(events)):
                for ids, size in encode(batch):
                    if ids == [start, end]:
                        events["documents dropped because they have no tokens"] += 1
                        continue
                    tokens, documents = tokens + len(ids), documents + 1
                    data, offset = np.array(ids, dtype).tobytes(), tokens.to_bytes(8, "little")
                    ids_file.write(data)
                    offsets_file.write(offset)
                    sizes_file.write(size.to_bytes(8, "little"))
                    digest.update(data + offset)
                progress.advance(tokens - progress.done)
            progress.advance(0, f"in {documents:,} documents", always=True)
        if not documents:
            raise ToolkitError(f"{corpus.name} holds no text.")
        info = {"dtype": dtype, "tokens": tokens, "documents": documents, "fingerprint": digest.hexdigest()}
        atomic.write_json(folder / "info.json", info | {"events": dict(events)})

    key = fingerprint(corpus.key, splitting_rules(tokenizer), vocabulary, start, end, masked)
    result = Tokens(cached(corpus.cache, "tokens", key, build))
    for event, count in result.info["events"].items():
        note(f"{corpus.name}: {event}: {count:,}.")
    return result


def _edges(tokenizer: Any, masked: bool) -> tuple[int, int]:
    def first(*roles: str) -> int:
        for role in roles:
            if (token := getattr(tokenizer, f"{role}_token_id")) is not None:
                return token
        raise ToolkitError(f"The tokenizer has no {' or '.join(roles)} token to mark documents with. Use another.")

    return (first("cls", "bos"), first("sep", "eos")) if masked else (first("bos", "eos", "cls"), first("eos", "sep"))


def splitting_rules(tokenizer: Any) -> Any:
    """What decides how the tokenizer splits text, beside its vocabulary."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return type(tokenizer).__name__, tokenizer.name_or_path
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    return json.dumps([description[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")])


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.content)
        if size >= CHARACTERS_PER_CALL:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
