"""A process reads, tokenises and identifies only its share, and the batches are what they would be without that."""

import pytest
import torch

import toolkit as tk
from tests.support import models, tasks
from tests.support.processes import launch, outcomes
from tests.support.text import prose
from toolkit.data.tokens import Splitter
from toolkit.run.batches import Batcher
from toolkit.run.resume import agreed_fingerprint, data_fingerprint

TEXTS = [{"text": prose(1 + number % 9, number)} for number in range(120)]


def corpus(**options):
    return tk.load_corpora(tk.RecipeSettings(data=TEXTS, eval_data=[{"text": "ka"}]), **options)[0]


@pytest.mark.parametrize("kind", ["apart", "none", "masked", "examples"])
def test_a_process_reads_its_own_examples_and_gets_the_same_window(kind, monkeypatch):
    tokenizer = tasks.chat_tokenizer()
    if kind == "examples":
        settings = tk.ReplySettings(data=tasks.records("finetune", 90), max_length=99)
        data, _ = tk.load_examples(tk.ReplyEncoder(tokenizer, settings))
    else:
        tokens = tk.tokenize(corpus(), tokenizer, masked=kind == "masked")
        data = tk.MaskedRows(tokens, 16) if kind == "masked" else tk.CausalRows(tokens, 16, kind)
    plain = [data[index] for index in range(len(data))]
    assert data.lengths(range(len(data))) == [len(example["input_ids"]) for example in plain]

    reads, read = [], type(data).__getitem__
    monkeypatch.setattr(type(data), "__getitem__", lambda data, index: reads.append(index) or read(data, index))
    batcher, indices = Batcher(tk.CausalLM(), 4, rank=3, processes=16), range(len(data) - 64, len(data))
    found, expected = batcher.window(data, indices, 0), batcher.window(plain, indices, 0)
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)
    assert (found.info, found.tokens) == (expected.info, expected.tokens)
    assert len(reads) == 4 + 1  # one is read to check the lengths


def characters_tokenised(folder):
    stream = tk.Stream(
        corpus(streaming=True), tasks.chat_tokenizer(), lambda tokens: tk.CausalRows(tokens, 16), buffer=800
    )
    counts, encode = [], Splitter._encode
    Splitter._encode = lambda splitter, texts: counts.append(sum(map(len, texts))) or encode(splitter, texts)
    settings = tk.Settings(output_dir=folder, steps=40, batch_size=6, micro_batch_size=2, precision="fp32")
    run = tk.Run(tasks.decoder(num_hidden_layers=1), stream, tk.CausalLM(), settings)
    return [run.step(batch).loss for batch in run], sum(counts)


def test_the_processes_share_the_tokenising_of_a_stream(tmp_path):
    ((expected, alone),) = launch(1, characters_tokenised, tmp_path / "one")
    for losses, characters in launch(3, characters_tokenised, tmp_path / "three"):
        assert losses == pytest.approx(expected, abs=1e-5)
        assert characters < alone / 2


def identify(changed_on=None):
    from toolkit.run import resume

    accelerator, data = tk.create_accelerator("fp32"), models.rows(64 * 8)
    if accelerator.process_index == changed_on:
        data[64 * changed_on]["input_ids"] = [1]
    reads, fetch = [], resume.fetch
    resume.fetch = lambda data, indices: reads.extend(indices) or fetch(data, indices)
    return agreed_fingerprint(accelerator, data, "data"), len(reads)


def test_the_processes_share_the_reading_that_identifies_the_data():
    digest = data_fingerprint(models.rows(64 * 8))
    assert launch(4, identify) == [(digest, 64 * chunks) for chunks in (4, 5, 5, 4)]
    assert all("differs between processes" in failure.message for failure in outcomes(4, identify, 2))


def identify_few():
    accelerator = tk.create_accelerator("fp32")
    return agreed_fingerprint(accelerator, models.rows(9, seed=accelerator.process_index == 1), "data")


def test_a_process_with_no_share_of_the_reading_still_has_to_agree():
    assert all("differs between processes" in failure.message for failure in outcomes(3, identify_few))


def test_a_mixture_within_a_mixture_is_identified():
    data = tk.mix({"a": tk.mix({"c": models.rows(3), "d": models.rows(4)}, [1, 1]), "b": models.rows(5)}, [1, 1])
    assert agreed_fingerprint(tk.create_accelerator("fp32"), data, "data") == data_fingerprint(data)


def prefetched_losses(folder, is_ahead):
    stream = tk.Stream(corpus(streaming=True), tasks.chat_tokenizer(), lambda ids: tk.CausalRows(ids, 16), buffer=800)
    objective = tk.CausalLM()
    objective.seen = []
    run = tk.Run(
        tasks.decoder(num_hidden_layers=1), stream, objective, tk.Settings(output_dir=folder, steps=12, batch_size=6)
    )
    run._prefetcher.is_on = is_ahead  # as on a GPU
    losses = []
    for batch in run:
        losses.append(run.step(batch).loss)
        if run.accelerator.is_main_process:
            objective.seen = []
    return losses


def with_and_without_prefetching(folder):
    return prefetched_losses(folder / "ahead", True), prefetched_losses(folder / "not", False)


def test_one_process_may_change_its_objective_while_a_streams_next_batch_is_ready(tmp_path):
    for found, expected in launch(2, with_and_without_prefetching, tmp_path):
        assert found == expected
