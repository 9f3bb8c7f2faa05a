"""The flags of `recipes/seq2seq.py`."""

from dataclasses import dataclass

from toolkit.settings.fields import setting
from toolkit.settings.finetuning import GenerationSettings


@dataclass(kw_only=True)
class Seq2SeqSettings(GenerationSettings):
    source_column: str | None = setting(None, "The column of sources, or several to join: a,b. Default: detected.")
    target_column: str | None = setting(None, "The column of targets. Default: detected.")
    prefix: str = setting("", "Text to put before each source, such as 'summarize: '.", kind="identity")
    source_language: str | None = setting(None, "The source's code, for a multilingual model.", kind="identity")
    target_language: str | None = setting(None, "The target's code, for a multilingual model.", kind="identity")
    allow_unknown_tokens: bool = setting(False, "Train although the tokenizer cannot write many of the targets.")
    max_target_length: int | None = setting(None, "Default: --max-length.", kind="identity", at_least=4)
    max_new_tokens: int | None = setting(None, "Most tokens to generate. Default: --max-target-length.", at_least=1)
    num_beams: int = setting(1, "Beams in generation; 1 is greedy.", at_least=1)
