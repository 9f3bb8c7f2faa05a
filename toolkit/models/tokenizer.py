"""What fine-tuning adds to a tokenizer: tokens, a pad token and a chat template."""

from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from toolkit.base.errors import ToolkitError
from toolkit.data.files import read_lines
from toolkit.models.loading import require_tokenizer
from toolkit.settings.finetuning import FinetuneSettings

LONGEST_TEMPLATE_LINE = 1 << 20


def prepare_tokenizer(tokenizer: Any, settings: FinetuneSettings) -> list[int]:
    """Changes it in place, and returns the ids of the tokens whose embeddings have to be learnt."""
    wanted = list(settings.add_tokens)
    _add(tokenizer, [AddedToken(token, normalized=True) for token in wanted])
    if settings.special_tokens:
        make_special(tokenizer, wanted)
    source = getattr(settings, "chat_template", None)
    if source:
        tokenizer.chat_template, used = _read_template(source)
        _add(tokenizer, used)
        make_special(tokenizer, [token.content for token in used if token.special])
        wanted += [token.content for token in used]
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise ToolkitError("The tokenizer has neither a pad nor an EOS token to pad with. Use another.")
        tokenizer.pad_token = tokenizer.eos_token  # safe, since nothing here masks by the pad token's id
    return sorted({*tokenizer.convert_tokens_to_ids(wanted)})


def make_special(tokenizer: Any, tokens: list[str]) -> None:
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    tokenizer.add_tokens([token for token in tokens if token not in special], special_tokens=True)


def _add(tokenizer: Any, tokens: list[AddedToken]) -> None:
    """Adding one that is there already would take away its being special."""
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token.content not in known])


def _read_template(source: str) -> tuple[str, list[AddedToken]]:
    """A template, and the added tokens that it uses if it comes from a model."""
    path = Path(source).expanduser()
    if path.is_file():
        return "".join(read_lines(path, None, LONGEST_TEMPLATE_LINE, Counter())), []
    if path.suffix in (".jinja", ".j2", ".txt"):
        raise ToolkitError(f"--chat-template {source} is no file. Name a Jinja file, or a model that has a template.")
    donor: Any = require_tokenizer("--chat-template", source)
    if not donor.chat_template:
        raise ToolkitError(f"--chat-template {source} has no chat template. Name an instruction-tuned model.")
    template = donor.get_chat_template()
    used = [
        token for token in donor.added_tokens_decoder.values() if token.content.strip() and token.content in template
    ]
    return template, [AddedToken(token.content, normalized=False, special=token.special) for token in used]
