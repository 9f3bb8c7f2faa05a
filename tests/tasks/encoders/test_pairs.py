"""Records with two sides: a source and a target, or a chosen and a rejected reply."""

import pytest
import torch
import transformers

import toolkit as tk
from tests.support import tasks
from tests.support.text import EOS


def preferences(data, **changes):
    encoder, found = tasks.encode(tk.PreferenceEncoder, tasks.chat_tokenizer(), data, **changes)
    return [encoder.show(example) for example in found]


def translations(data, tokenizer=None, **changes):
    return tasks.encode(tk.Seq2SeqEncoder, tokenizer or tasks.tokenizer("$A </s>"), data, **changes)


def turn(role, content):
    return {"role": role, "content": content}


def test_preferences_as_text_are_joined_as_they_are():
    expected = ["chosen:\n<s>Sky is⟦ blue</s>⟧\nrejected:\n<s>Sky is⟦ black</s>⟧"]
    assert preferences([{"prompt": "Sky is", "chosen": " blue", "rejected": " black"}], as_chat=False) == expected
    assert preferences([{"chosen": "Sky is blue", "rejected": "Sky is black", "margin": "0.5"}]) == expected


def test_preferences_as_conversations_score_only_the_replies_that_differ():
    prompt = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    good, bad = turn("assistant", "yes"), turn("assistant", "no")
    before = "<s><turn>user\na<end>\n<turn>assistant\nb<end>\n<turn>user\nc<end>\n<turn>assistant\n"
    for record in (
        {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        {"prompt": prompt, "chosen": "yes", "rejected": "no"},
        {"chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {"input": {"messages": prompt}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"prompt": "a", "chosen": [*prompt, good], "rejected": [*prompt, bad]},
        {
            "conversations": prompt,
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ):
        assert preferences([record]) == [f"chosen:\n{before}⟦yes<end>⟧\nrejected:\n{before}⟦no<end>⟧"], record


def test_pairs_with_nothing_to_prefer_are_dropped_and_counted(capsys):
    sides = [("a", "b"), ("a", "a"), ("", "b"), ("x" * 9 + "a", "x" * 9 + "b")]
    rows = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in sides]
    assert len(preferences(rows, max_length=8, as_chat=False)) == 1
    notes = capsys.readouterr().err
    assert "both are the same: 2" in notes
    assert "nothing that tells the replies apart: 1" in notes


def test_a_pair_with_two_prompts_is_refused():
    sides = {side: [turn("user", side), turn("assistant", "x")] for side in ("chosen", "rejected")}
    with pytest.raises(tk.ToolkitError, match="must share their prompt"):
        preferences([sides])


def test_aligned_files_and_columns_give_the_same_examples(tmp_path):
    (tmp_path / "a.en").write_text("one\ttab\ntwo\n")
    (tmp_path / "a.de").write_bytes(b"eins\r\nzwei")
    pairs = [("one\ttab", "eins"), ("two", "zwei")]
    expected = translations([{"Source": s, "Target": t} for s, t in pairs], prefix="de: ")[1]
    assert (expected[1]["input_ids"], expected[1]["labels"]) == ([*b"de: two", EOS], [*b"zwei", EOS])
    assert translations([tmp_path / "a.en", tmp_path / "a.de"], prefix="de: ")[1] == expected
    nested = [{"translation": {"de": t, "en": s}} for s, t in pairs]
    assert translations(nested, prefix="de: ", source_column="en")[1] == expected
    with pytest.raises(tk.ToolkitError, match="The columns are 'de', 'en'"):
        translations(nested)


def test_a_cut_target_is_still_scored_against_its_whole_text():
    (example,) = translations([{"source": "a", "target": "abcdefgh"}], max_target_length=4)[1]
    assert (example["labels"], example["target"]) == ([*b"abc", EOS], "abcdefgh")


def test_a_multilingual_tokenizer_needs_and_uses_its_language_codes():
    names = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a"]
    tokenizer = transformers.NllbTokenizer({name: n for n, name in enumerate(names)}, [])
    data = [{"source": "a", "target": "a"}]
    with pytest.raises(tk.ToolkitError, match="--source-language and --target-language"):
        translations(data, tokenizer)
    with pytest.raises(tk.ToolkitError, match="spells the codes"):
        translations(data, tokenizer, source_language="fra_Latn", target_language="de")
    encoder, (example,) = translations(data, tokenizer, source_language="fra_Latn", target_language="deu_Latn")
    firsts = [example["input_ids"][0], example["labels"][0], encoder.generation_tokens["forced_bos_token_id"]]
    assert tokenizer.convert_ids_to_tokens(firsts) == ["fra_Latn", "deu_Latn", "deu_Latn"]


def test_mbart_generates_from_the_token_that_it_is_trained_to_start_from():
    tokenizer = transformers.MBartTokenizer([(name, 0.0) for name in ["<s>", "<pad>", "</s>", "<unk>", "▁", "a"]])
    languages = {"source_language": "en_XX", "target_language": "de_DE"}
    encoder, (example,) = translations([{"source": "a", "target": "a"}], tokenizer, **languages)
    started = transformers.models.mbart.modeling_mbart.shift_tokens_right(torch.tensor([example["labels"]]), 1)
    assert encoder.generation_tokens == {"decoder_start_token_id": started[0, 0].item()}


def test_an_articles_source_is_not_mistaken_for_the_article():
    assert translations([{"source": "Times", "article": "long", "summary": "short"}])[1][0]["source"] == "long"


def test_targets_that_the_model_cannot_write_are_counted_and_many_are_refused(capsys):
    tokenizer = transformers.T5Tokenizer([(name, 0.0) for name in ["<pad>", "</s>", "<unk>", "▁", "a"]], extra_ids=0)
    rows = [{"source": "a", "target": target} for target in ("a  a", "añ", *"aaaa")]
    translations(rows, tokenizer)
    assert "cannot write them: 1 (first: row 2)" in capsys.readouterr().err
    with pytest.raises(tk.ToolkitError, match=r"row 2: .*--allow-unknown-tokens"):
        translations(rows[:2], tokenizer)
    assert len(translations(rows[:2], tokenizer, allow_unknown_tokens=True)[1]) == 2
