"""`vlm.py`. The expected values come from the model's own processor and loss, on one unpadded example at a time."""

import base64
from collections import Counter

import datasets
import pytest
import torch
import transformers
from PIL import Image

import toolkit as tk
from recipes import vlm
from tests.support import plain, tasks
from tests.support import vlm as tiny
from tests.support.processes import launch
from toolkit.data.order import step_examples
from toolkit.data.sources import load_tables

END = 261
TOWERS = ("vision_model", "vision_tower", "visual")


def run(values, processor=None, **changes):
    return vlm.main(vlm.Settings(**values | changes), processor=processor)


def inputs_of(processor, messages, images, **options):
    """What plain transformers makes of a conversation."""
    images = iter(images)
    messages = [
        turn | {"content": [p | {"image": next(images)} if p["type"] == "image" else p for p in turn["content"]]}
        for turn in messages
    ]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def own_loss(model, processor, path):
    total = count = 0
    for record in tasks.read_jsonl(path):
        messages = record["messages"]
        images = [Image.open(path.parent / name) for name in record.get("images", [])]
        inputs = inputs_of(processor, messages, images)
        labels = torch.full_like(inputs["input_ids"], -100)
        for place in range(1, len(messages), 2):
            start = inputs_of(processor, messages[:place], images, add_generation_prompt=True)["input_ids"].shape[1]
            end = inputs["input_ids"][0].tolist().index(END, start) + 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
        total += model(**inputs, labels=labels).loss * (labels != -100).sum()
        count += (labels != -100).sum()
    return total / count


def own_replies(model, processor, path):
    for record in tasks.read_jsonl(path):
        images = [Image.open(path.parent / name) for name in record.get("images", [])]
        inputs = inputs_of(processor, record["messages"][:-1], images, add_generation_prompt=True)
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
        yield processor.decode([token for token in ids if token not in (END, tasks.EOS)]).strip()


def exported(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_loss_gradient_and_replies_are_the_models_own_and_the_export_loads(family, tmp_path, capsys):
    values = tiny.workplace(family, tmp_path)
    takes_video = family in ("llava_onevision", *tiny.QWEN_TOWERS)
    given = tiny.processor(family) if takes_video else None  # AutoProcessor would need torchvision.
    scores = run(values, given, metric=["exact_match"])
    assert "slower" not in capsys.readouterr().err  # The fused loss is used, and mixed rows share micro-batches.

    start = tiny.model(family)
    frozen = {name: weight for name, weight in start.named_parameters() if name.split(".")[1] in TOWERS}
    expected = own_loss(start, tiny.processor(family), values["data"])
    gradients = torch.autograd.grad(expected, [w for name, w in start.named_parameters() if name not in frozen])
    norm = torch.nn.utils.get_total_norm(gradients)
    assert plain.logged(tmp_path / "run")[1] == pytest.approx(expected.item(), abs=1e-5)
    assert plain.logged(tmp_path / "run", "grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)

    model = exported(tmp_path / "run/model")
    processor = given or transformers.AutoProcessor.from_pretrained(tmp_path / "run/model")
    unchanged = {name for name, weight in model.named_parameters() if weight.equal(start.get_parameter(name))}
    assert frozen and unchanged == frozen.keys()
    assert scores["eval_loss"] == pytest.approx(own_loss(model, processor, values["eval_data"]).item(), abs=1e-5)
    replies = list(own_replies(model, processor, values["eval_data"]))
    assert [line["generated_reply"] for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl")] == replies
    run({"output_dir": tmp_path / "run"}, given, predict=values["eval_data"])
    assert [line["prediction"] for line in tasks.read_jsonl(tmp_path / "run/predict/predictions.jsonl")] == replies


def test_an_adapter_resumes_to_the_same_bits_and_its_export_keeps_the_image_size(tmp_path):
    values = tiny.workplace("idefics3", tmp_path) | {"lora_rank": 2, "max_image_size": 16, "batch_size": 4}
    expected = run(values, output_dir=tmp_path / "unbroken")
    assert run(values, stop_after=1) == {}
    assert run(values, cache_dir=tmp_path / "another cache") == expected
    folder = tmp_path / "run/model"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    assert len(processor.image_processor(Image.new("RGB", (40, 40)))["pixel_values"][0]) == 1  # a single tile
    loss = own_loss(exported(folder), processor, values["eval_data"]).item()
    assert loss != pytest.approx(own_loss(tiny.model("idefics3"), processor, values["eval_data"]).item(), abs=1e-3)
    scored = run(
        {"model": folder, "max_length": 512}, eval_data=values["eval_data"], eval_only=True, output_dir=tmp_path / "out"
    )
    assert [expected["eval_loss"], scored["eval_loss"]] == pytest.approx([loss] * 2, abs=1e-5)


def test_lora_trains_the_tower_or_the_projector_only_if_it_is_named(tmp_path, capsys):
    values = tiny.workplace("idefics3", tmp_path) | {"lora_rank": 2, "steps": 1, "warmup": 0, "samples": 0}
    # A chat model stops at the end of a turn already, so its export is the adapter alone.
    transformers.GenerationConfig(eos_token_id=[tasks.EOS, END]).save_pretrained(values["model"])
    for number, (targets, train_vision, parts) in enumerate(
        [
            ("all-linear", False, {"text_model"}),
            ("all-linear connector", False, {"text_model", "connector"}),
            ("all-linear vision_model", True, {"text_model", "vision_model"}),
            ("q_proj !vision_model", False, {"text_model"}),
        ]
    ):
        folder = tmp_path / str(number)
        run(values, lora_targets=targets.split(), train_vision=train_vision, output_dir=folder)
        learnt = {name: w.any() for name, w in exported(folder / "model").named_parameters() if "lora_B" in name}
        assert {name.split(".")[1] for name in learnt} == parts and all(learnt.values())
    assert "slower" not in capsys.readouterr().err
    with pytest.raises(tk.ToolkitError, match="Add --train-vision, or the target '!vision_model'"):
        run(values, lora_targets=["all-linear", "vision_model"])
    with pytest.raises(tk.ToolkitError, match="--lora-targets all-linear vision_model"):
        run(values, train_vision=True)


LAYOUT_CASES = {
    "projector": {},
    "tower": {"train_vision": True},
    "adapted-tower": {"train_vision": True, "lora_rank": 2, "lora_targets": ["q_proj", "fc1", "linear_1"]},
    "sharded": {"train_vision": True, "shard": True},
    "sharded-frozen": {"shard": True},
}


def run_cases(values, name, **changes):
    folder = values["output_dir"]
    return [run(values | own | changes, output_dir=folder / name / case) for case, own in LAYOUT_CASES.items()]


@pytest.mark.slow
def test_two_processes_give_the_same_run_although_one_has_no_image(tmp_path):
    """Each process has one example of a step. The steps have no image at all, an image on one, and images on both."""
    counts = 1, 0, 3, 0, 0, 2
    values = tiny.workplace("llava", tmp_path, train=counts, valid=(0, 3, 0))
    values |= {"batch_size": 2, "steps": 6, "metric": ["exact_match"], "seed": 1, "output_dir": tmp_path / "runs"}
    steps = (step_examples(step, len(counts), batch_size=2, seed=1) for step in range(1, 7))
    assert {sum(counts[place] > 0 for place in places) for places in steps} == {0, 1, 2}

    expected = run_cases(values, "one", micro_batch_size=2)
    found = launch(2, run_cases, values, "two", micro_batch_size=1)[0]
    for case, ours, theirs in zip(LAYOUT_CASES, found, expected, strict=True):
        one, two = (tmp_path / "runs" / name / case for name in ("one", "two"))
        assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], abs=1e-5), case
        assert plain.logged(two) == pytest.approx(plain.logged(one), abs=1e-5), case
        assert plain.logged(two, "grad_norm") == pytest.approx(plain.logged(one, "grad_norm"), rel=1e-4), case
    assert len({round(scores["eval_loss"], 4) for scores in expected}) == 3  # The tower does train, where it should.


def encoded(data, family="llava", **changes):
    settings = vlm.Settings(eval_data=data, preview=True, **changes)
    return list(tk.load_examples(vlm.ImageChatEncoder(tiny.processor(family), settings))[1][""])


def chat(*contents):
    return [{"role": ["user", "assistant"][place % 2], "content": content} for place, content in enumerate(contents)]


def test_every_form_of_the_data_gives_the_same_example_and_an_upright_image_on_white(tmp_path, capsys):
    image = Image.new("RGBA", (40, 12), (0, 0, 0, 0))
    image.paste((255, 0, 0, 255), (0, 0, 20, 12))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    image.save(tmp_path / "a.png", exif=exif)
    upright = Image.new("RGB", (12, 40), "white")
    upright.paste((255, 0, 0), (0, 0, 12, 20))
    processor = tiny.processor("qwen2_vl")
    question = {"type": "text", "text": "Who?"}
    expected = inputs_of(processor, chat([{"type": "image"}, question], [{"type": "text", "text": "Me"}]), [upright])

    stored = {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}
    url = "data:image/png;base64," + base64.b64encode(stored["bytes"]).decode()
    records = [
        {"messages": chat([{"type": "image"}, question], "Me"), "images": ["a.png"]},
        {"messages": chat("<image>Who?", "Me"), "images": ["a.png"]},
        {"messages": chat("Who?", "Me"), "images": "a.png"},
        {"messages": chat([{"type": "image", "image": "a.png"}, question], "Me")},
        {"messages": chat([{"type": "image_url", "image_url": {"url": url}}, question], "Me")},
    ]
    (tmp_path / "table.csv").write_text("image,question,answer\na.png,Who?,Me\n")
    hub = datasets.Dataset.from_list([{"images": [stored], "messages": chat("<image>Who?", "Me")}])
    hub = hub.cast_column("images", datasets.List(datasets.Image()))
    hub.to_parquet(tmp_path / "hub.parquet")
    sources = tasks.write_jsonl(tmp_path / "all.jsonl", records), tmp_path / "table.csv", hub, tmp_path / "hub.parquet"
    examples = [example for source in sources for example in encoded(source, "qwen2_vl")]
    assert (
        "<|image_pad|>*10<|vision_end|>Who?<end>\n<turn>assistant\n⟦Me<end>⟧\nImages: a.png" in capsys.readouterr().out
    )
    assert len(examples) == 8
    objective = vlm.ImageReplies(processor, [END], vlm.Settings())
    for example in examples:
        assert example["input_ids"] == expected["input_ids"][0, :-1].tolist()
        assert objective.collate([example])["model_inputs"]["pixel_values"].equal(expected["pixel_values"])


def test_truncation_keeps_an_image_whole_or_leaves_it_out(tmp_path):
    path = tasks.write_jsonl(tmp_path / "a.jsonl", tiny.conversations(tmp_path, [3]))
    (whole,) = encoded(path)
    places = [place for place, token in enumerate(whole["input_ids"]) if token == 262]
    assert len(places) == 3 * 16
    for length, kept in ((places[40], 2), (len(whole["input_ids"]) - 1, 3)):
        (cut,) = encoded(path, max_length=length)
        assert (cut["input_ids"].count(262), cut["images"]) == (16 * kept, whole["images"][:kept])
    with pytest.raises(tk.ToolkitError, match="leaves none of the reply: 1"):
        encoded(path, max_length=places[20])


def test_no_image_is_both_trained_on_and_scored(tmp_path):
    names = [row["images"][0] for row in tiny.conversations(tmp_path, [1] * 10)]
    rows = [{"image": name, "question": question, "answer": "a"} for name in names for question in "bcde"]
    settings = vlm.Settings(data=tasks.write_jsonl(tmp_path / "a.jsonl", rows))
    train, valid = tk.load_examples(vlm.ImageChatEncoder(tiny.processor("llava"), settings))
    trained, scored = ({example["images"][0]["name"] for example in part} for part in (train, valid[""]))
    assert (len(train), len(valid[""])) == (36, 4) and trained.isdisjoint(scored)


def test_a_text_recipe_reads_a_stored_file_as_stored_runs_have_it(tmp_path):
    """GRPO's examples carry every column, so another reading would change the data of a run that resumes."""
    rows = [{"prompt": "a", "answer": "b", "image": {"bytes": b"GIF\xff", "path": "a.gif"}}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    (table,), _ = load_tables(tk.RecipeSettings(data=tmp_path / "a.parquet"), "table")
    assert next(table.read(Counter())).values["image"] == {"bytes": "GIF\ufffd", "path": "a.gif"}


def test_bad_rows_are_refused_by_file_and_line(tmp_path):
    good = tiny.conversations(tmp_path, [1])[0]
    (name,) = good["images"]
    (tmp_path / "cut.png").write_bytes((tmp_path / name).read_bytes()[:200])
    (tmp_path / "page.png").write_text("<html>")
    cases = [
        (chat("<image>?", "a"), ["gone.png"], r"cannot read .*gone\.png: No such file"),
        (chat("<image>?", "a"), ["cut.png"], r"cannot use cut\.png: .*truncated"),
        (chat("<image>?", "a"), ["page.png"], r"cannot use page\.png: it is not an image"),
        (chat("<image>?", "a"), ["\x89PNG\0"], "cannot read .*PNG.*: it is not a path"),
        (chat("<image>?", "a"), ["iVBO" * 2000], r"cannot read '(iVBO){5}': it is not a path"),
        (chat("<image><image>?", "a"), [name], "the messages have places for 2 images, but the row has 1"),
        (chat("<image>?", "a"), [name, name], "the messages have places for 1 images, but the row has 2"),
        (chat([{"type": "image"}], "a"), [], "the messages have places for 1 images, but the row has 0"),
        (chat("?", "<image>"), [name], "an image is in a message that is not the user's"),
        (chat("<boi>?", "a"), [], "the text has <boi>"),
        (chat([{"type": "video"}], "a"), [], "message 1 holds more than text"),
    ]
    for messages, images, problem in cases:
        path = tasks.write_jsonl(tmp_path / "a.jsonl", [good, {"messages": messages, "images": images}])
        with pytest.raises(tk.ToolkitError, match=rf"a\.jsonl, line 2: {problem}"):
            encoded(path, "gemma3")
    for record, problem in (
        ({"photo": name, "messages": chat("?", "a")}, "No row has an image.*--image-column"),
        ({"image": name, "text": "A caption"}, "no questions about the images"),
        ({"image": name, "answer": "A caption"}, "no questions about the images"),
    ):
        with pytest.raises(tk.ToolkitError, match=problem):
            encoded(tasks.write_jsonl(tmp_path / "a.jsonl", [record]))


def test_a_run_outlasts_a_move_of_its_images_but_not_a_change(tmp_path):
    (tmp_path / "here").mkdir()
    values = tiny.workplace("llava", tmp_path)
    rows = tiny.conversations(tmp_path / "here", [1] * 10)
    for row in rows:  # Only the images tell the rows apart, and some have to be held out.
        row["messages"] = rows[0]["messages"]
    tasks.write_jsonl(tmp_path / "here/a.jsonl", rows)
    run(values, data=tmp_path / "here/a.jsonl", eval_data=[], stop_after=1)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    values |= {"data": moved / "a.jsonl", "eval_data": []}
    assert run(values)["eval_examples"] == 1
    Image.open(moved / "0-0-0.png").rotate(180).save(moved / "0-0-0.png")
    with pytest.raises(tk.ToolkitError, match="training data"):
        run(values, steps=3)
