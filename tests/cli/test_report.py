import base64
import io
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import toolkit as tk
from recipes import pretrain
from recipes import vlm as vlm_recipe
from tests.support import models, plain, runs, tasks, vlm
from tests.support.text import prose
from toolkit.cli.main import main

HOSTILE = ['<script>alert("x")</script>', '"><img src=x onerror=1>', "a & b {{ 7 * 7 }} </td>"]


class Page(HTMLParser):
    """Its tags, its text, and the cells of each row of its tables."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows, self._in_cell = Counter(), set(), "", [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}
        self.rows += [[]] if tag == "tr" else []
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.text += text
        if self._in_cell:
            self.rows[-1][-1] += text


def summary(capsys, *words):
    capsys.readouterr()
    main(["report", *map(str, words)])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    return {line[:17].strip(): line[17:] for line in lines}


def test_a_run_writes_its_page_when_it_stops_and_when_it_ends(tmp_path, capsys):
    runs.train_shallow(tmp_path, stop_after=6)
    assert ["State", "stopped before its end"] in Page(tmp_path / "report.html").rows
    runs.train_shallow(tmp_path, stop_after=13)
    runs.train_shallow(tmp_path)
    runs.train_shallow(tmp_path)  # finished, so no resume
    page = Page(tmp_path / "report.html")
    assert ["State", "finished"] in page.rows
    charts = ["Loss", "eval_perplexity", "Learning rate", "Gradient norm", "Tokens per second"]
    assert page.tags["svg"] == len(charts)
    assert all(title in page.text for title in charts)
    assert [page.text.count(f"Resumed after step {step}") for step in (6, 13, 20)] == [len(charts), len(charts), 0]

    step, best = min(plain.logged(tmp_path, "eval_loss").items(), key=lambda item: item[1])
    shown = summary(capsys, tmp_path)
    assert (shown["Step"], shown["Resumed after"]) == ("20 of 20", "steps 6, 13")
    assert shown["Best score"] == f"eval_loss {best:.5g} at step {step}"
    assert shown["Checkpoints"] == "steps " + ", ".join(map(str, runs.checkpoints(tmp_path)))


def test_a_run_that_is_still_going_is_reported_without_torch_and_undisturbed(tmp_path):
    empty = [{"input_ids": [5]}] * 2  # no targets, so its step is skipped
    settings = runs.settings(tmp_path, steps=4, batch_size=1)
    run = tk.Run(models.shallow(), [*empty, *runs.TRAIN[:2]], tk.CausalLM(), settings)
    for batch in run:
        run.step(batch)
        if run.steps_done == 4:
            command = [sys.executable, "-X", "importtime", "-m", "toolkit", "report", tmp_path]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "| torch" not in done.stderr
    for line in ("State          running", "Step           4 of 4", "Steps skipped  2 (no targets)"):
        assert line in done.stdout
    assert run.results["steps_trained"] == 4


def test_a_classifiers_page_counts_its_confusions_and_keeps_all_text_as_text(tmp_path, capsys):
    rows = [row | {"label": HOSTILE[number % 3]} for number, row in enumerate(tasks.records("classify", 40))]
    rows = [row | {"text": f"{HOSTILE[0]} {row['text']}"} for row in rows] + [{"text": " ", "label": HOSTILE[0]}] * 2
    folder = tmp_path / "<b onclick=x>"
    tasks.run(
        "classify",
        tasks.workplace("classify", tmp_path),
        data=rows,
        eval_data=rows[:20],
        allow_overlap=True,
        task="single_label",
        output_dir=folder,
    )
    page = Page(folder / "report.html")
    assert not page.tags.keys() & {"script", "img", "link", "a", "iframe"}
    assert not page.attributes & {"src", "href", "onclick", "onerror"}
    assert folder.name in page.text

    pairs = Counter((line["label"], line["prediction"]) for line in tasks.read_jsonl(folder / "predictions.jsonl"))
    assert ["", *sorted(HOSTILE)] in page.rows
    for true in HOSTILE:
        assert [true, *(str(pairs[true, said] or "·") for said in sorted(HOSTILE))] in page.rows
    assert summary(capsys, folder)["Rows dropped"] == "training data: records dropped because they have no text: 2"


def thumbnails(row):
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in re.findall(r'base64,(.*?)"', row)]


def test_each_image_is_beside_its_own_prediction_even_once_the_data_is_gone(tmp_path):
    values = tasks.workplace("images", tmp_path) | {"steps": 1}
    tasks.write_images(tmp_path / "valid", 24, seed=1)
    Image.new("RGB", (900, 300), "red").save(tmp_path / "valid/blue/large.png")
    tasks.run("images", values)
    files = {path.name: Image.open(path).copy() for path in (tmp_path / "valid").rglob("*.png")}
    shutil.rmtree(tmp_path / "valid")
    main(["report", str(tmp_path / "run")])
    rows = [row for row in (tmp_path / "run/report.html").read_text().split("<tr>") if "<img" in row]
    assert len(rows) == 8
    for row in rows:
        (shown,) = thumbnails(row)
        true = files[re.search(r"\w+\.png<", row)[0][:-1]]
        assert shown.size == ((160, 53) if true.width == 900 else true.size)
        assert np.mean(shown, (0, 1)) == pytest.approx(np.mean(true, (0, 1)), abs=4)

    tasks.run("images", values, eval_data=[], overwrite=True, steps=2, stop_after=1)
    assert not list((tmp_path / "run").glob(".*thumbnails*"))


def test_a_sample_shows_its_images_and_the_true_reply_beside_the_generated_one(tmp_path, capsys):
    values = vlm.workplace("llava", tmp_path, train=[1], valid=[2]) | {"steps": 1}
    vlm_recipe.main(vlm_recipe.Settings(**values))
    assert "Images:" not in capsys.readouterr().out
    (record,) = tasks.read_jsonl(values["eval_data"])
    (generated,) = tk.predict_with(vlm_recipe, tmp_path / "run", [with_pictures(record, tmp_path)])["prediction"]
    page = Page(tmp_path / "run/report.html")
    sample = page.rows[page.rows.index(["images", "prompt", "expected", "sample"]) + 1]
    assert sample[2:] == [record["messages"][-1]["content"][0]["text"], generated]
    sizes = [Image.open(tmp_path / name).size for name in record["images"]]
    assert [image.size for image in thumbnails((tmp_path / "run/report.html").read_text())] == sizes * 2


def with_pictures(record, folder):
    return record | {"images": [Image.open(folder / name) for name in record["images"]]}


def test_the_page_begins_with_the_scores_and_names_a_taggers_wrong_words(tmp_path):
    scores = {"loss": 2.0, "f1": 0.5, "examples": 30, "dropped": 0}
    by_set = {"": scores, "news_": scores | {"f1": 0.25, "examples": 20}, "f1_": scores | {"f1": 1.0, "examples": 10}}
    results = {f"eval_{name}{score}": value for name, own in by_set.items() for score, value in own.items()}
    (tmp_path / "results.json").write_text(json.dumps(results))
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "eval_loss": 9, "eval_f1": 0.125}\n')
    line = {"tokens": ["In", "Oslo"], "tags": ["O", "B-LOC"], "prediction": ["O", "B-PER"]}
    tasks.write_jsonl(tmp_path / "predictions.jsonl", [line | {"prediction": line["tags"]}, line])
    main(["report", str(tmp_path)])
    page = Page(tmp_path / "report.html")
    assert "".join(page.text.rpartition(tmp_path.name)[2].split()).startswith("Finalscoresf10.5loss2These")
    assert page.rows[:3] == [["set", "f1", "loss", "examples"], ["news", "0.25", "2", "20"], ["f1", "1", "2", "10"]]
    assert [row for row in page.rows if row[0] == "In Oslo"] == [["In Oslo", "Oslo: B-LOC → B-PER"]]

    (tmp_path / "results.json").unlink()
    main(["report", str(tmp_path)])
    assert "Latestscoresf10.125loss9" in "".join(Page(tmp_path / "report.html").text.split())


def test_a_streams_dropped_rows_are_reported_before_its_run_ends(tmp_path, capsys):
    rows = [{"text": prose(30, number)} for number in range(40)] + [{"text": " "}] * 3
    values = {"data": tasks.write_jsonl(tmp_path / "web.jsonl", rows), "output_dir": tmp_path / "run"}
    values |= {"max_length": 16, "vocab_size": 280, "steps": 4, "stop_after": 1}
    pretrain.main(pretrain.Settings(streaming=True, **values))
    assert summary(capsys, tmp_path / "run")["Rows dropped"].endswith("web.jsonl: empty documents dropped: 3")


def test_the_page_has_the_scores_by_class(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"eval_loss": 1, "per_class": {"cat": {"f1": 0.25}}}))
    main(["report", str(tmp_path)])
    assert ["cat", "0.25"] in Page(tmp_path / "report.html").rows


def test_of_many_labels_the_most_confused_are_shown_and_their_rows_add_up(tmp_path):
    lines = [{"label": f"l{n:02}", "prediction": f"l{n:02}"} for n in range(30)] * 2
    lines += [{"label": "l29", "prediction": "l28"}] * 5 + [
        {"label": "l29", "prediction": f"l{n:02}"} for n in range(25)
    ]
    tasks.write_jsonl(tmp_path / "predictions.jsonl", lines)
    (tmp_path / "results.json").write_text('{"eval_loss": 1}')
    main(["report", str(tmp_path)])
    rows = {row[0]: row[1:] for row in Page(tmp_path / "report.html").rows if len(row) == 22}
    last = dict(zip(rows[""], rows["l29"], strict=True))
    assert (last["l28"], last["l29"], last["any other"]) == ("5", "2", "7")


def test_samples_are_kept_by_step_and_those_past_a_checkpoint_go_with_it(tmp_path):
    def train(name, leave_at):
        run = tk.Run(models.shallow(), runs.TRAIN, tk.CausalLM(), runs.settings(tmp_path, steps=4))
        for batch in run:
            run.step(batch)
            if run.steps_done != 3 or name == "first":
                run.log_samples([{"prompt": HOSTILE[1], "reply": f"{name} {run.steps_done}"}])
            if run.steps_done == 2:
                run.save()
            if run.steps_done == leave_at:
                break

    train("first", leave_at=3)
    train("second", leave_at=None)
    replies = [row[1] for row in Page(tmp_path / "report.html").rows if row[0] == HOSTILE[1]]
    assert replies == ["second 4", "first 2", "first 1"]


def test_several_runs_are_overlaid_with_only_the_settings_that_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.train_shallow(tmp_path / "a/run", steps=2)
    runs.train_shallow(tmp_path / "b/run", steps=2, learning_rate=0.5)
    main(["report", "a/run", "b/run"])
    page = Page(tmp_path / "comparison.html")
    assert [cell for cell in page.rows[0] if cell.startswith("--")] == ["--learning-rate"]
    assert {row[0]: row[-1] for row in page.rows[1:3]} == {"a/run": "0.003", "b/run": "0.5"}
    assert ["", "● a/run", "● b/run"] in page.rows
    assert page.tags["polyline"] == 2 * page.tags["svg"]


def test_any_scripts_log_will_do_with_values_that_are_not_finite_and_a_torn_line(tmp_path, capsys):
    rows = [{"step": 1, "loss": 2.0, HOSTILE[1]: 1e308}, {"step": 2, "loss": float("nan"), HOSTILE[1]: -1e308}]
    rows += [{"step": 3, "loss": None, "note": "text", "zero": 0}, {"step": "x"}, [1]]
    (tmp_path / "metrics.jsonl").write_text("\r\n".join(map(json.dumps, rows)) + '\r\n{"step": 4, "lo', "utf-8-sig")
    shown = summary(capsys, tmp_path)
    assert (shown["Step"], shown["Loss"], shown["Rows dropped"]) == ("3", "2 at step 1", "not recorded")
    page = Page(tmp_path / "report.html")
    assert (page.tags["svg"], page.tags["img"]) == (3, 0)


def test_a_page_replaces_only_an_earlier_one_and_a_wrong_folder_is_named(tmp_path):
    runs.train_shallow(tmp_path / "runs/a", steps=1)
    (mine := tmp_path / "mine.html").write_text("mine")
    with pytest.raises(SystemExit, match="is not a report of the toolkit's"):
        main(["report", str(tmp_path / "runs/a"), "--output", str(mine)])
    assert mine.read_text() == "mine"
    page = tmp_path / "runs/a/report.html"
    page.write_text(edited := page.read_text().replace("<h2>Curves", "My remarks <h2>Curves"))
    for _ in range(2):
        main(["report", str(tmp_path / "runs/a")])
    assert [path.read_text() for path in page.parent.glob("edited-*")] == [edited]
    with pytest.raises(SystemExit, match="is not a run folder"):
        main(["report", str(tmp_path / "runs")])


def test_history_has_a_row_for_each_step_with_its_evaluation(tmp_path):
    run = tk.Run(models.shallow(), runs.TRAIN, tk.CausalLM(), runs.settings(tmp_path, steps=6), valid=runs.VALID)
    assert run.history.empty
    run.fit()
    assert run.history["loss"].to_dict() == plain.logged(tmp_path)
    assert tk.history(tmp_path)["eval_loss"].dropna().to_dict() == plain.logged(tmp_path, "eval_loss")


def test_several_runs_are_ranked_beside_the_settings_that_differ(tmp_path, capsys):
    for name, rate, loss, accuracy in [("a", 0.1, 0.5, 0.9), ("b", 0.2, 0.3, 0.7), ("<c>", 0.3, 0.4, 0.8)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"learning_rate": rate, "seed": 0, "output_dir": name}))
        (tmp_path / name / "metrics.jsonl").write_text(
            json.dumps({"step": 5, "eval_loss": loss, "eval_accuracy": accuracy}) + "\n"
        )
    folders = [str(tmp_path / name) for name in ("a", "b", "<c>")]
    main(["report", *folders, "--output", str(tmp_path / "page.html")])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[:4]] == [
        ["run", "eval_loss", "eval_accuracy", "step", "--learning-rate"],
        ["b", "0.3", "0.7", "5", "0.2"],
        ["<c>", "0.4", "0.8", "5", "0.3"],
        ["a", "0.5", "0.9", "5", "0.1"],
    ]
    first_table = (tmp_path / "page.html").read_text().partition("</table>")[0]
    assert re.findall(r"<tr><td [^>]*>(.*?)<", first_table) == ["b", "&lt;c&gt;", "a"]
    main(["report", *folders, "--output", str(tmp_path / "page.html"), "--by", "accuracy"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:4]] == ["a", "<c>", "b"]


def test_dropped_and_truncated_examples_are_shown_only_if_there_are_any(tmp_path, capsys):
    counts = {"eval_dropped": 0, "eval_truncated": 3, "eval_truncated_references": 0}
    (tmp_path / "results.json").write_text(json.dumps({"eval_loss": 1.5, "eval_examples": 9} | counts))
    assert summary(capsys, tmp_path)["Final scores"] == "eval_loss 1.5  eval_truncated 3"


def test_the_most_confident_mistakes_come_first(tmp_path):
    lines = [{"text": f"t{n}", "label": "a", "prediction": "ab"[n % 2], "probability": n / 40} for n in range(20, 40)]
    (tmp_path / "predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "results.json").write_text("{}")
    main(["report", str(tmp_path)])
    assert re.findall(r">t(\d+)<", (tmp_path / "report.html").read_text()) == [str(n) for n in range(39, 23, -2)]
