"""Each document here is two ready ids: 1, and its own number."""

import gzip
import json
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise

import datasets
import pytest

import toolkit as tk
from tests.support import models, plain
from tests.support.processes import launch, outcomes
from tests.support.runs import settings
from tests.support.text import byte_tokenizer, prose

ALONE = partial(tk.CausalRows, max_length=8, packing="none")


def write_shards(folder, sizes):
    (folder / "shards").mkdir()
    numbers = iter(range(sum(sizes)))
    for shard, size in enumerate(sizes):
        lines = "".join(f'{{"input_ids": [1, {number}]}}\n' for number in islice(numbers, size))
        (folder / f"shards/{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "valid.txt").write_text("valid")


def corpus_in(folder):
    chosen = tk.RecipeSettings(data=folder / "shards", eval_data=folder / "valid.txt")
    return tk.load_corpora(chosen, streaming=True)[0]


def stream_of(corpus):
    return tk.Stream(corpus, byte_tokenizer(), ALONE, buffer=20)


def take(stream, count, seed=0, cursor=None):
    rows, cursors = zip(*islice(stream.rows(seed, cursor), count), strict=True)
    return [int(row["shift_labels"][0]) for row in rows], json.loads(json.dumps(cursors))


def test_each_epoch_has_each_document_once_and_any_cursor_goes_on_exactly(tmp_path):
    write_shards(tmp_path, [33, 7, 0, 60])
    stream = stream_of(corpus_in(tmp_path))
    numbers, cursors = take(stream, 230)
    assert sorted(numbers[:100]) == sorted(numbers[100:200]) == list(range(100))
    assert len({tuple(numbers[:100]), tuple(numbers[100:200]), tuple(take(stream, 100, seed=1)[0])}) == 3
    assert sum(b == a + 1 for a, b in pairwise(numbers)) < 50
    for done in (1, 9, 10, 20, 47, 99, 100, 101, 200):
        assert take(stream, 230 - done, cursor=cursors[done - 1]) == (numbers[done:], cursors[done:])


def test_a_resume_reads_from_its_own_shard_on(tmp_path):
    write_shards(tmp_path, [25] * 10)
    corpus, opened = corpus_in(tmp_path), []
    numbers, cursors = take(stream_of(corpus), 250)
    counting = replace(corpus.pieces, read=lambda n, events: opened.append(n) or corpus.pieces.read(n, events))
    assert take(stream_of(replace(corpus, pieces=counting)), 1, cursor=cursors[184])[0] == [numbers[185]]
    assert opened[0] == numbers[185] // 25
    assert len(opened) <= 2  # the next buffer is read ahead


def test_a_change_that_the_fingerprint_misses_is_refused_where_it_matters(tmp_path):
    write_shards(tmp_path, [30])
    stream = stream_of(corpus_in(tmp_path))
    _, cursors = take(stream, 15)
    (tmp_path / "shards/0.jsonl.gz").write_bytes(gzip.compress(b'{"input_ids": [1, 2]}\n' * 30))
    with pytest.raises(tk.ToolkitError, match="has changed at the run's position"):
        take(stream, 1, cursor=cursors[-1])


@pytest.mark.parametrize("given", ["as a file", "as an IterableDataset"])
def test_packed_rows_hold_every_text_that_is_not_held_out_and_drops_are_counted(tmp_path, given):
    texts = [prose(5, number) for number in range(80)]
    rows = [{"text": text} for text in [*texts, " ", ""]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = tmp_path / "a.jsonl" if given == "as a file" else datasets.Dataset.from_list(rows).to_iterable_dataset(4)
    corpus, scored = tk.load_corpora(tk.RecipeSettings(data=data), streaming=True)
    held_out = [text for text, _ in scored[""].read(None)]
    stream, targets = tk.Stream(corpus, byte_tokenizer(), partial(tk.CausalRows, max_length=16), buffer=500), []
    for row, cursor in stream.rows(seed=0):
        if cursor["place"][0]:
            break
        targets, events = targets + row["shift_labels"].tolist(), cursor["events"]
    assert 0 < len(held_out) < 10
    assert sorted(targets) == sorted(byte for text in {*texts} - {*held_out} for byte in [*text.encode(), 257])
    assert events == {"empty documents dropped": 2}


def train(folder, name, **changes):
    """Returns the numbers of each step's documents on this rank."""
    model, stream, seen = models.llama(vocab_size=260), stream_of(corpus_in(folder)), {}
    run = tk.Run(model, stream, tk.CausalLM(), settings(folder / name, **changes))
    for window in run:
        run.step(window)
        real = [batch for batch, mark in zip(window, window.info, strict=True) if mark.real_rows != 0]
        seen[run.steps_done] = [number for batch in real for number in batch["shift_labels"][:, 0].tolist()]
    return seen


def batches(ranks):
    return {step: sorted(number for rank in ranks for number in rank[step]) for step in ranks[0]}


@pytest.mark.slow
def test_uneven_shards_end_on_one_step_with_every_row_used(tmp_path):
    write_shards(tmp_path, [3, 5])
    steps = batches(launch(2, train, tmp_path, "run", batch_size=4, steps=4, workers=2))
    assert sorted(steps[1] + steps[2]) == sorted(steps[3] + steps[4]) == list(range(8))


@pytest.mark.slow
def test_a_streamed_run_resumes_and_branches_with_the_same_batches_on_any_process_count(tmp_path):
    write_shards(tmp_path, [40, 25, 35])
    expected, found = batches([train(tmp_path, "unbroken")]), {}
    for processes, stop_after in [(2, 3), (3, 6), (1, None)]:
        found |= batches(launch(processes, train, tmp_path, "moved", stop_after=stop_after))
    assert found == expected
    assert plain.logged(tmp_path / "moved") == pytest.approx(plain.logged(tmp_path / "unbroken"), abs=1e-5)

    train(tmp_path, "resumed", stop_after=9)
    branch = train(tmp_path, "branch", from_checkpoint=tmp_path / "resumed/checkpoints/step-9")
    assert batches([branch]) == {step: expected[step] for step in range(10, 21)}
    train(tmp_path, "resumed")
    assert plain.logged(tmp_path / "resumed") == plain.logged(tmp_path / "unbroken")


def test_a_stream_needs_steps_and_a_broken_shard_ends_every_rank(tmp_path):
    write_shards(tmp_path, [20, 20])
    with pytest.raises(tk.ToolkitError, match="Give --steps"):
        train(tmp_path, "run", steps=None, epochs=1)
    (tmp_path / "shards/2.jsonl").write_text('{"input_ids": [1, 999]}\n')
    for failure in outcomes(2, train, tmp_path, "run"):
        assert "2.jsonl, line 1: token id 999" in failure.message
