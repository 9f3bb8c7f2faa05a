"""Generating replies, and the tokens that end them."""

from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.data.padding import padded_inputs

GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


class Truncated(str):
    """A text that reached its length limit before a stop token."""


def stop_ids_of(model: Any, stop_ids: Iterable[int] = ()) -> list[int]:
    """Return `stop_ids`, followed by every EOS id in the model's generation config."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return list(dict.fromkeys([*stop_ids, *([own] if isinstance(own, int) else own or [])]))


def stop_generation_at(model: Any, stop_ids: Sequence[int]) -> None:
    """Add `stop_ids` to the model's generation config, so that its export generates as evaluation did."""
    ids = stop_ids_of(model, stop_ids)
    model.generation_config.eos_token_id = ids if len(ids) > 1 else ids[0]


def complete(model: Any, prompts: list[list[int]], stop_ids: list[int], most: int, **options: Any) -> list[list[int]]:
    """Return each prompt's greedy completion of at most `most` tokens, up to and including its stop token."""
    inputs = {name: rows.to(model.device) for name, rows in padded_inputs(prompts, stop_ids[0], "left").items()}
    ends = {"eos_token_id": stop_ids, "pad_token_id": stop_ids[0], "max_new_tokens": most}
    output = model.generate(**inputs, **ends, **GREEDY, use_cache=True, **options)
    return [ids[: _stop_in(ids, stop_ids) + 1] for ids in output[:, inputs["input_ids"].shape[1] :].tolist()]


def decode_reply(tokenizer: Any, ids: list[int], stop_ids: Sequence[int], **options: Any) -> str:
    """Decode `ids` up to the first stop token. If there is none, the text is `Truncated`."""
    end = _stop_in(ids, stop_ids)
    text = tokenizer.decode(ids[:end], **options or {"clean_up_tokenization_spaces": False}).strip()
    return text if end < len(ids) else Truncated(text)


def count_truncated(texts: Iterable[str]) -> int:
    return sum(isinstance(text, Truncated) for text in texts)


def _stop_in(ids: list[int], stop_ids: Sequence[int]) -> int:
    return next((place for place, token in enumerate(ids) if token in stop_ids), len(ids))
