"""The embedding recipe, against sentence-transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import toolkit as tk
from tests.support import tasks
from tests.support.embedding import first_step
from tests.support.processes import launch
from tests.support.text import prose
from toolkit.checkpoint.migrate import IMPLIED

PROMPTS = {"query": "ask: ", "document": "tell: "}
TRIPLETS = [
    {part: prose(1 + n % 3, f"{part}{n}") + str(n) for part in ("anchor", "positive", "negative")} for n in range(9)
]


def saved_embedder(folder, pooling="mean", include_prompt=True, more=(), model=None):
    base = tasks.save_model("embed", folder / "base", model or tasks.encoder(dropout=0.0, attention_dropout=0.0))
    parts = [modules.Transformer(str(base)), modules.Pooling(16, pooling, include_prompt), *more]
    model = SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu")
    model.save(str(folder / "embedder"), create_model_card=False)
    return model


def examples_of(data, **changes):
    settings = tk.EmbedSettings(data=data, eval_data=data, allow_overlap=True, max_length=64, **changes)
    encoder = tk.EmbeddingEncoder(tasks.tokenizer("<s> $A </s>"), settings, tk.Embedder())
    return list(tk.load_examples(encoder)[0])


@pytest.mark.parametrize(
    ("pooling", "include_prompt", "processes", "size"),
    [
        ("mean", True, 2, 2),
        ("cls", True, 1, 9),
        ("mean", False, 1, 4),
        (("lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"), False, 1, 4),
    ],
)
def test_loss_and_gradient_equal_the_librarys_on_one_whole_batch(tmp_path, pooling, include_prompt, processes, size):
    model = saved_embedder(tmp_path, pooling, include_prompt)
    roles = {"anchor": "query", "positive": "document", "negative": "document"}
    columns = [model.preprocess([row[part] for row in TRIPLETS], prompt=PROMPTS[role]) for part, role in roles.items()]
    expected = losses.MultipleNegativesRankingLoss(model)(columns, None)
    expected.backward()
    gradients = {name: weight.grad for name, weight in model[0].auto_model.named_parameters()}
    for loss, found in launch(processes, first_step, tmp_path, TRIPLETS, size):
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(found, gradients, rtol=0, atol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"lora_rank": 2, "merge_adapter": True}])
def test_the_export_loads_in_the_library_and_gets_our_scores_there(tmp_path, changes):
    before = saved_embedder(tmp_path, "cls", more=[modules.Normalize()]).encode("a")
    rows = [*TRIPLETS, {**TRIPLETS[0], "positive": "a second answer"}]
    values = {
        "model": tmp_path / "embedder",
        "data": rows,
        "eval_data": rows,
        "allow_overlap": True,
        "output_dir": tmp_path / "run",
    }
    results = tasks.run("embed", values, steps=3, learning_rate=3e-3, batch_size=4, precision="fp32", **changes)

    model = SentenceTransformer(str(tmp_path / "run/model"), device="cpu")
    assert model.prompts == PROMPTS
    assert math.hypot(*model.encode("a")) == pytest.approx(1)
    assert model.encode("a") != pytest.approx(before, abs=1e-4)
    for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl"):
        cosine = model.encode_query(line["anchor"]) @ model.encode_document(line["positive"])
        assert line["cosine"] == pytest.approx(cosine, abs=1e-5)
    queries = {row["anchor"]: row["anchor"] for row in rows}
    corpus = {row[part]: row[part] for row in rows for part in ("positive", "negative")}
    relevant = {anchor: {row["positive"] for row in rows if row["anchor"] == anchor} for anchor in queries}
    expected = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, write_csv=False)(model)
    for name in ("recall@1", "recall@5", "recall@10", "mrr@10", "ndcg@10"):
        assert results[f"eval_{name.replace('@', '_at_')}"] == pytest.approx(expected[f"cosine_{name}"])


def test_equal_texts_are_no_negatives_of_each_other():
    keys = torch.tensor([[1, 10, 0], [2, 10, 11], [1, 12, 2], [3, 13, 0]])
    competing = [[(0, 1), (3, 1), (1, 2), (2, 2)], [(1, 1), (2, 1), (3, 1), (1, 2)]]
    competing += [[(2, 1), (1, 1), (3, 1), (1, 2), (2, 2)], [(3, 1), (0, 1), (1, 1), (2, 1), (1, 2), (2, 2)]]
    vectors = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))
    logits = [torch.stack([2 * vectors[row, 0] @ vectors[place] for place in own]) for row, own in enumerate(competing)]
    found = tk.InBatchNegatives(tasks.tokenizer(), scale=2).ranking_loss(vectors, keys)
    torch.testing.assert_close(found, torch.stack([-row.log_softmax(0)[0] for row in logits]))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Question": "a", "Answer": "b"}, [["a", "b"]]),
        ({"query": "a", "pos": ["b", "c"], "neg": ["d", "e"]}, [["a", "b", "d", "e"], ["a", "c", "d", "e"]]),
        ({"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": ""}, [["a", "b", "c"]]),
        ({"query": "a", "pos_doc": "b", "negative_passage": "c", "neg_scores": [0.5]}, [["a", "b", "c"]]),
        ({"query": "a", "pos": ["b"], "neg": ["c"], "pos_scores": [0.9], "neg_scores": [0.1]}, [["a", "b", "c"]]),
        ({"sent0": "a", "sent1": "b", "hard_neg": "c"}, [["a", "b", "c"]]),
        ({"question_id": "z", "question": "a", "answers": ["b"]}, [["a", "b"]]),
        ({"negative": "c", "sentence2": "b", "sentence1": "a"}, [["a", "b", "c"]]),
    ],
)
def test_columns_are_found_by_their_usual_names(record, expected):
    assert letters([record]) == list(map("".join, expected))


def test_negatives_are_read_though_the_first_record_has_none(tmp_path):
    rows = [{"anchor": "a", "positive": "b"}, {"anchor": "c", "positive": "d", "negative": "e"}]
    assert [len(example["ids"]) for example in examples_of(tasks.write_jsonl(tmp_path / "a.jsonl", rows))] == [2, 3]


@pytest.mark.parametrize("names", [("text", "label"), ("source", "text", "summary")])
def test_a_label_or_a_provenance_is_not_taken_for_the_anchor(names):
    with pytest.raises(tk.ToolkitError, match="--anchor-column"):
        examples_of([dict.fromkeys(names, "a")])


def test_columns_that_cannot_be_told_are_refused_with_the_flag():
    with pytest.raises(tk.ToolkitError, match="--anchor-column"):
        examples_of([{"left": "a", "right": "b"}])
    assert examples_of([{"left": "a", "right": "b"}], anchor_column="right")[0]["texts"] == ["b", "a"]


def test_a_plain_encoder_takes_the_mean_and_a_dense_layer_is_refused(tmp_path):
    saved_embedder(tmp_path, more=[modules.Dense(16, 8)])
    assert tk.Embedder.load(tk.EmbedSettings(model=tmp_path / "base")) == tk.Embedder(pooling=["mean"])
    with pytest.raises(tk.ToolkitError, match="Dense"):
        tk.Embedder.load(tk.EmbedSettings(model=tmp_path / "embedder"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ["old layout", "long", "t5"])
def test_vectors_equal_the_librarys_before_and_after_training(tmp_path, kind):
    made = {"long": tasks.encoder(max_position_embeddings=1100), "t5": tasks.encoder_decoder()}.get(kind)
    saved_embedder(tmp_path, ("max", "mean"), False, [modules.Normalize()], made)
    folder = tmp_path / "embedder"
    if kind == "old layout":
        (folder / "sentence_bert_config.json").unlink()
        (folder / "sentence_roberta_config.json").write_text('{"max_seq_length": 24, "do_lower_case": true}')
        edit(folder / "config_sentence_transformers.json", truncate_dim=20, prompts={"document": "Tell: "})
    texts = [" ΟΔΟΣ <S> Up ", "a </s> b", "word " * (250 if kind == "long" else 9)]
    values = {"model": folder, "data": TRIPLETS, "eval_data": TRIPLETS, "precision": "fp32", "batch_size": 4}
    tasks.run("embed", values, steps=1, allow_overlap=True, output_dir=tmp_path / "run")
    for number, model in enumerate([folder, tmp_path / "run/model"]):
        library = SentenceTransformer(str(model), device="cpu")
        for column, expected in {"query": library.encode_query(texts), "text": library.encode_document(texts)}.items():
            changes = {"predict": [{column: text} for text in texts], "output_dir": tmp_path / f"{column}{number}"}
            lines = tasks.read_jsonl(Path(tasks.run("embed", changes, model=model, precision="fp32")["path"]))
            found = torch.tensor([line["prediction"] for line in lines])
            assert found.shape[1] == (20 if kind == "old layout" else 32)
            torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message", "flags"),
    [
        ("sentence_bert_config.json", {"tokenizer_args": {"truncation_side": "left"}}, "tokenizer_args", None),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length", None),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task", None),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median", None),
        ("config_sentence_transformers.json", {"not_invented_yet": 1}, "not_invented_yet", None),
        ("config_sentence_transformers.json", {"similarity_fn_name": "dot"}, "--cosine", {"cosine": True}),
        ("config_sentence_transformers.json", {"prompts": {"passage": "p"}}, "--document", {"document_prompt": "p"}),
        (
            "config_sentence_transformers.json",
            {"prompts": {"sort": "s", "document": "p"}, "default_prompt_name": "sort"},
            "--query-prompt",
            {"query_prompt": ""},
        ),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(tmp_path, file, changes, message, flags):
    saved_embedder(tmp_path)
    edit(tmp_path / "embedder" / file, **changes)
    with pytest.raises(tk.ToolkitError, match=message):
        tk.Embedder.load(tk.EmbedSettings(model=tmp_path / "embedder"))
    if flags:
        embedder = tk.Embedder.load(tk.EmbedSettings(model=tmp_path / "embedder", **flags))
        assert embedder.prompts["document"] == (PROMPTS["document"] if "cosine" in flags else "p")


def letters(data, **changes):
    return ["".join(chr(ids[1]) for ids in example["ids"]) for example in examples_of(data, **changes)]


def test_a_list_of_scored_answers_is_refused_until_its_matches_are_named():
    file = tasks.INPUTS / "mined-lists-with-scores.jsonl"
    with pytest.raises(tk.ToolkitError, match=r"line 1: .*--matches first"):
        examples_of(file)
    found = [[bytes(ids[1:-1]).decode() for ids in example["ids"]] for example in examples_of(file, matches="first")]
    assert found == [[row["query"], *row["answer"]] for row in tasks.read_jsonl(file)]

    rows = [{"query": "a", "answer": "['b', 'c', 'd']", "labels": "[0, 1, 0]", "negative": "e"}]
    with pytest.raises(tk.ToolkitError, match="--matches COLUMN"):
        examples_of(rows)
    assert letters(rows, matches="labels") == ["acbde"]
    assert letters(rows, matches="all") == ["abe", "ace", "ade"]
    with pytest.raises(tk.ToolkitError, match="a 1 or a 0 for each"):
        examples_of(file, matches="scores")


def test_only_a_list_that_is_named_as_positives_matches_without_a_flag():
    with pytest.raises(tk.ToolkitError, match="--matches first"):
        examples_of([{"query": "a", "candidates": ["b", "c"]}])
    assert letters([{"query": "a", "candidates": ["b", "c"]}], matches="first") == ["abc"]
    assert letters([{"query": "a", "pos": ["b", "c"], "neg": ["d"], "pos_scores": [0.9, 0.8]}]) == ["abd", "acd"]
    with pytest.raises(tk.ToolkitError, match="'labels' looks like a verdict"):
        examples_of([{"query": "a", "positives": ["b", "c"], "labels": [1, 0]}])
    assert letters([{"query": "a", "answers": ["b"]}]) == ["ab"]


@pytest.mark.parametrize(("column", "marks"), [("is_duplicate", [1, 0]), ("label", ["entailment", "contradiction"])])
def test_pairs_that_do_not_match_are_not_learnt_as_matches(column, marks):
    rows = [{"sentence1": a, "sentence2": b, column: mark} for a, b, mark in zip("ac", "bd", marks, strict=True)]
    with pytest.raises(tk.ToolkitError, match="--where"):
        examples_of(rows)
    assert letters(rows, where=[f"{column}={marks[0]}"]) == ["ab"]


@pytest.mark.parametrize("negatives", [["c"] * 101, ["c" * 62] * 65])
def test_a_long_list_of_negatives_is_refused_until_it_is_cut(negatives):
    rows = [{"anchor": "a", "positive": "b", "negatives": negatives}]
    with pytest.raises(tk.ToolkitError, match="--max-negatives"):
        examples_of(rows)
    assert letters(rows, max_negatives=2) == ["abcc"]
    assert letters(rows, max_negatives=200) == ["ab" + "c" * len(negatives)]


def test_a_run_of_the_release_goes_on_with_the_prompt_that_it_borrowed(tmp_path):
    saved_embedder(tmp_path).save(str(tmp_path / "model"))
    edit(tmp_path / "model/config_sentence_transformers.json", prompts={"query": "q", "passage": "p"})
    settings = tk.EmbedSettings(model=str(tmp_path / "model"), strict_prompts=IMPLIED["strict_prompts"])
    assert tk.Embedder.load(settings).prompts["document"] == "p"
