import math
import os
import random

import pytest

import toolkit as tk
from tests.support import tasks
from tests.support.processes import launch
from toolkit.tasks.classification import class_scores, correlations
from toolkit.tasks.scorer import Scorer
from toolkit.tasks.seq2seq import overlap_scores
from toolkit.tasks.tagging import span_scores

MODULE = """
import datasets
import evaluate


class Same(evaluate.Metric):
    def _info(self):
        kind = datasets.Value(self.config_name.replace("default", "int64"))
        return evaluate.MetricInfo("", "", datasets.Features({"predictions": kind, "references": kind}))

    def _compute(self, predictions, references, scale=1):
        hits = [p == r for p, r in zip(predictions, references)]
        return {"score": scale * sum(hits) / len(hits), "seen": len(hits), "hits": hits}
"""


@pytest.fixture
def module(tmp_path):
    (tmp_path / "same.py").write_text(MODULE)
    return str(tmp_path / "same.py")


def spans(tags):
    """(start, end, type) as CoNLL's scorer reads BIO: an I that continues nothing begins a span."""
    found = []
    for place, tag in enumerate(tags):
        if tag[0] == "I" and found and found[-1][1:] == (place, tag[2:]):
            found[-1] = (found[-1][0], place + 1, tag[2:])
        elif tag != "O":
            found.append((place, place + 1, tag[2:]))
    return set(found)


def test_span_scores_equal_a_plain_count():
    draw = random.Random(0)
    said, true = (
        [draw.choices(["O", "O", "B-a-b", "I-a-b", "B-c", "I-c"], k=1 + n % 7) for n in range(200)] for _ in "12"
    )
    hits = sum(len(spans(a) & spans(b)) for a, b in zip(said, true, strict=True))
    guessed, present = (sum(len(spans(tags)) for tags in side) for side in (said, true))
    scores = Scorer(span_scores)(said, true)
    expected = [hits / guessed, hits / present, 2 * hits / (guessed + present)]
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)


@pytest.mark.parametrize("tags", ["B-X I-X O B-X", "B-X E-X O S-X", "B-X L-X O U-X", "X X O X", "b_X i_X o b_X"])
def test_each_tagging_scheme_marks_the_same_spans(tags):
    scores = Scorer(span_scores)([["B-X", "I-X", "O", "O"]], [tags.split()])
    assert (scores["precision"], scores["recall"]) == (1, 0.5)


def test_sets_with_nothing_to_find_are_scored_without_error():
    assert Scorer(span_scores)([["O"]], [["O"]]) == {"precision": 0, "recall": 0, "f1": 0, "accuracy": 1}
    assert math.isnan(correlations([1.0, 1.0], [1.0, 2.0])["pearson"])
    assert class_scores([[0, 0]], [[0, 0]])["accuracy"] == 1


@pytest.mark.parametrize("words", ["the Cat sat on mats", "кот сидел на тёплом ковре"])
def test_overlap_scores_equal_their_definitions_in_any_script(words):
    scores = overlap_scores([words.rpartition(" ")[0]], [words])
    expected = {"bleu": 100 * math.exp(1 - 5 / 4), "rouge1": 800 / 9, "rouge2": 600 / 7, "rougeL": 800 / 9}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_local_module_with_options_is_logged_and_can_pick_the_best_step(module, tmp_path):
    values = tasks.workplace("classify", tmp_path)
    best = {"best_metric": "same", "higher_is_better": True, "eval_every": 2}
    results = tasks.run("classify", values, metric=[f"{module}:scale=100"], **best)
    assert results["eval_same"] == pytest.approx(100 * results["eval_accuracy"])
    assert results["eval_same_seen"] == 7


def test_with_a_metric_finetune_generates_every_reply(module, tmp_path):
    rows = [{"prompt": prompt, "completion": prompt[0] * 2} for prompt in ("a?", "bbbbb?", "ccc?")]
    unseen = [*rows, {"prompt": "a?", "completion": "zz"}]
    values = tasks.workplace("finetune", tmp_path) | {"data": rows, "eval_data": unseen, "learning_rate": 0.03}
    assert tasks.run("finetune", values, metric=[f"{module}:string"], steps=40, allow_overlap=True)["eval_same"] == 0.75
    lines = tasks.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [line["generated_reply"] for line in lines] == ["aa", "bb", "cc", "aa"]


def test_a_module_that_does_not_fit_the_task_is_refused_before_training(module, tmp_path):
    with pytest.raises(tk.ToolkitError, match="failed on predictions such as"):
        tasks.run("seq2seq", tasks.workplace("seq2seq", tmp_path), metric=[module])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (tk.GRPOSettings, {"reward": ["mine.py:short"], "answer_pattern": "####"}, "Add exact_match to --reward"),
        (tk.EmbedSettings, {"anchor_column": "a", "text_column": "b"}, "Give only one"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(kind, given, message):
    with pytest.raises(tk.ToolkitError, match=message):
        kind(**given)


def score_often(module, cache):
    import evaluate.config

    evaluate.config.HF_METRICS_CACHE = cache
    right = 1 + int(os.environ["RANK"])
    scorer = Scorer(class_scores, [module])
    return [tuple(map(scorer([1] * right + [0] * (4 - right), [1] * 4).get, ("accuracy", "same"))) for _ in range(30)]


def test_jobs_that_share_a_cache_score_independently_and_in_memory(module, tmp_path):
    """H5."""
    results = launch(2, score_often, module, tmp_path / "shared")
    assert results == [[(0.25, 0.25)] * 30, [(0.5, 0.5)] * 30]
    assert not [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]


@pytest.mark.real_data
def test_wnut17s_published_predictions_get_their_published_score(real_data):
    def tags(name):
        encoder, found = tasks.encode(tk.TaggingEncoder, tasks.tokenizer(), real_data / "wnut17" / name)
        return [[encoder.labels[tag] for tag in example["tags"]] for example in found]

    scores = Scorer(span_scores)(tags("uh_ritual.test_predictions.txt"), tags("emerging.test.annotated"))
    assert round(100 * scores["f1"], 2) == 41.86
