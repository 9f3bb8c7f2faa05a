"""Image classification: reading files as people see them, folders and tables, and the export."""

import shutil
import struct
import zlib

import datasets
import numpy as np
import pytest
import safetensors.torch
import transformers
from PIL import Image

import toolkit as tk
from tests.support import plain, tasks
from tests.support.models import build
from toolkit.tasks.images import read_image

RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (100, 100, 100)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return halves("RGB", RED, BLUE).rotate(90, expand=True), {"exif": exif}


def paletted():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image, {"transparency": 1}


@pytest.mark.parametrize(
    ("file", "saved", "expected"),
    [
        ("turned.jpg", turned(), (RED, BLUE)),
        ("grey.png", (halves("L", 100, 255), {}), (GREY, WHITE)),
        ("deep.png", (halves("I;16", 100 * 257, 65535), {}), (GREY, WHITE)),
        ("float.tif", (halves("F", 100 / 255, 1.0), {}), (GREY, WHITE)),
        ("print.jpg", (halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), {}), (RED, WHITE)),
        ("clear.png", (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), {}), (RED, WHITE)),
        ("veil.png", (halves("LA", (0, 155), (0, 0)), {}), (GREY, WHITE)),
        ("palette.gif", paletted(), (RED, WHITE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_is_read_as_people_see_it(file, saved, expected, tmp_path):
    saved[0].save(tmp_path / file, **saved[1])
    image = read_image(tmp_path / file)
    assert (image.mode, image.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([image.getpixel((4, 8)), image.getpixel((28, 8))], expected, atol=3)


def vit(channels=3):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return build(
        transformers.ViTModel, transformers.ViTConfig(**shape, image_size=16, patch_size=4, num_channels=channels)
    )


def test_it_learns_and_the_pipeline_agrees_with_evaluation_and_predict(tmp_path):
    values = tasks.workplace("images", tmp_path)
    assert tasks.run("images", values, steps=30, learning_rate=0.01)["eval_accuracy"] == 1
    classify = transformers.pipeline("image-classification", str(tmp_path / "run/model"), device="cpu")
    tasks.run(
        "images",
        {},
        model=tmp_path / "run/model",
        predict=values["eval_data"],
        output_dir=tmp_path / "out",
        precision="fp32",
    )
    scored, predicted = (tasks.read_jsonl(tmp_path / folder / "predictions.jsonl") for folder in ("run", "out"))
    for line, other in zip(scored, predicted, strict=True):
        expected = {found["label"]: found["score"] for found in classify(str(values["eval_data"] / line["image"]))}
        assert other["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert line["probability"] == pytest.approx(max(expected.values()), abs=1e-5)


@pytest.mark.parametrize("model", [tasks.convnet, vit])
def test_an_adapter_and_its_merge_score_as_trained(model, tmp_path):
    values = tasks.workplace("images", tmp_path)
    tasks.save_model("images", values["model"], model())
    trained = tasks.run("images", values, lora_rank=2, merge_adapter=True)
    for export in ("adapter", "model"):
        found = tasks.run(
            "images", values, model=tmp_path / "run" / export, eval_only=True, output_dir=tmp_path / "out"
        )
        assert found["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("trains", [False, True])
def test_batch_norms_statistics_are_frozen_unless_asked_for(trains, tmp_path, capsys):
    values = tasks.workplace("images", tmp_path)
    tasks.run("images", values, train_batch_norm=trains, batch_size=4, steps=2)
    weights = safetensors.torch.load_file(tmp_path / "run/model/model.safetensors")
    assert any(value.any() for name, value in weights.items() if name.endswith("running_mean")) == trains
    assert ("depends on the micro-batch size" in capsys.readouterr().err) == trains


def test_augmentation_is_seeded_and_is_off_in_evaluation(tmp_path):
    values = tasks.workplace("images", tmp_path) | {"learning_rate": 0, "batch_size": 17, "eval_every": 1, "steps": 3}
    values |= {"eval_data": values["data"], "allow_overlap": True}
    tasks.run("images", values)
    tasks.run("images", values, augment="none", output_dir=tmp_path / "plain")
    (loss,) = set(plain.logged(tmp_path / "run", "eval_loss").values())
    assert [*plain.logged(tmp_path / "plain").values()] == pytest.approx([loss] * 3, abs=1e-6)
    assert len({round(value, 6) for value in [loss, *plain.logged(tmp_path / "run").values()]}) == 4


def test_a_table_and_a_folder_of_splits_give_the_same_run_which_outlasts_a_move(tmp_path):
    values = tasks.workplace("images", tmp_path)
    expected = tasks.run("images", values, output_dir=tmp_path / "folders")["eval_loss"]
    for split in ("train", "valid"):
        files = sorted((tmp_path / split).glob("*/*"))
        rows = "".join(f"{file.parent.name},{file.relative_to(tmp_path)}\n" for file in files)
        (tmp_path / f"{split}.csv").write_text("colour,photo\n" + rows)
        shutil.copytree(tmp_path / split, tmp_path / "all" / split)
    tables = {"data": tmp_path / "train.csv", "eval_data": tmp_path / "valid.csv", "output_dir": tmp_path / "tables"}
    assert tasks.run("images", values | tables)["eval_loss"] == expected
    tasks.run("images", values, data=tmp_path / "all", eval_data=[], stop_after=2)
    moved = (tmp_path / "all").rename(tmp_path / "moved")
    assert tasks.run("images", values, data=moved, eval_data=[])["eval_loss"] == expected


def test_images_that_are_stored_in_a_table_give_the_same_run_as_their_files(tmp_path):
    values = tasks.workplace("images", tmp_path) | {"steps": 2}
    expected = tasks.run("images", values, output_dir=tmp_path / "folders")["eval_loss"]
    sets = {}
    for split in ("train", "valid"):
        files = sorted((tmp_path / split).glob("*/*"))
        rows = [{"photo": {"bytes": file.read_bytes(), "path": None}, "label": file.parent.name} for file in files]
        sets[split] = datasets.Dataset.from_list(rows).cast_column("photo", datasets.Image())
        shutil.rmtree(tmp_path / split)
    sets["valid"].to_parquet(tmp_path / "valid.parquet")
    assert (
        tasks.run("images", values, data=sets["train"], eval_data=tmp_path / "valid.parquet")["eval_loss"] == expected
    )


def test_a_changed_image_is_noticed_at_a_resume(tmp_path):
    values = tasks.workplace("images", tmp_path)
    tasks.run("images", values, stop_after=1)
    Image.new("RGB", (16, 16)).save(values["data"] / "red/0.png")
    with pytest.raises(tk.ToolkitError, match="training data"):
        tasks.run("images", values)


def test_a_broken_missing_or_unlabelled_image_is_named_before_training(tmp_path, capsys):
    values = tasks.workplace("images", tmp_path)
    broken = values["data"] / "green/4.png"
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(tk.ToolkitError, match=r"green/4\.png: cannot read .*truncated"):
        tasks.run("images", values)
    rows = [{"path": str(tmp_path / f"{name}.png"), "label": name} for name in "ab"]
    with pytest.raises(tk.ToolkitError, match=r"line 1: cannot read .*a\.png: .*No such file"):
        tasks.run("images", values, data=tasks.write_jsonl(tmp_path / "table.jsonl", rows))
    assert not (tmp_path / "run").exists()
    tasks.run("images", values, skip_broken=True, preview=True)
    assert "cannot be read: 1 (first: 4.png)" in capsys.readouterr().err
    shutil.copy(values["data"] / "red/0.png", values["data"])
    with pytest.raises(tk.ToolkitError, match=r"0\.png is in no class's folder"):
        tasks.run("images", values)


def test_an_image_in_a_format_that_cannot_be_read_is_not_passed_over(tmp_path):
    saved(tmp_path, "ill/a.png", "well/b.png")
    (tmp_path / "ill/c.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(tk.ToolkitError, match=r"c\.dcm: cannot read.*--skip-broken"):
        read(tmp_path)


def test_a_timm_model_trains_and_its_export_loads_in_the_pipeline(tmp_path):
    pytest.importorskip("timm")
    values = tasks.workplace("images", tmp_path) | {"model": tmp_path / "timm"}
    about = {"architecture": "test_resnet", "input_size": [3, 32, 32]}
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=1000, pretrained_cfg=about)
    build(transformers.TimmWrapperForImageClassification, config).save_pretrained(values["model"])
    tasks.run("images", values)
    classify = transformers.pipeline("image-classification", str(tmp_path / "run/model"), device="cpu")
    for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl"):
        best = classify(str(values["eval_data"] / line["image"]))[0]
        assert best == {"label": line["prediction"], "score": pytest.approx(line["probability"], abs=1e-5)}


def test_a_model_of_one_channel_gets_grey_images(tmp_path):
    values = tasks.workplace("images", tmp_path) | {"model": tmp_path / "grey"}
    vit(channels=1).save_pretrained(values["model"])
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, image_mean=[0.5], image_std=[0.5])
    processor.save_pretrained(values["model"])
    assert tasks.run("images", values)["eval_examples"] == 7


def test_folders_whose_names_may_not_be_the_labels_are_refused(tmp_path):
    values = tasks.workplace("images", tmp_path)
    for split in ("val", "test"):
        shutil.copytree(values["data"], tmp_path / "all" / split)
    with pytest.raises(tk.ToolkitError, match="none named train"):
        tasks.run("images", values, data=tmp_path / "all")
    (values["data"] / "metadata.csv").write_text("file_name,label\n")
    with pytest.raises(tk.ToolkitError, match=r"metadata\.csv may hold the labels"):
        tasks.run("images", values)
    assert len(tasks.run("images", values, data=values["data"] / "**/*.png")["per_class"]) == 3


def saved(folder, *names, image=None):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("L", (16, 16), number)).save(folder / name)
    return folder


def read(data, **changes):
    """Each example's label, and its first pixel as the processor gets it."""
    encoder = tk.ImageEncoder(tk.ImageSettings(eval_data=data, preview=True, **changes))
    objective = tk.ImageClassification(None, [], "single_label")
    examples = tk.load_examples(encoder)[1][""]
    return [(encoder.labels[e["label"]], objective.image_of(e).getpixel((0, 0))[0]) for e in examples]


def test_splits_are_not_classes_and_their_table_finds_its_files(tmp_path):
    saved(tmp_path, "train/a.png", "train/b.png", "test/c.png")
    for data in (tmp_path, tmp_path / "*/*.png"):
        with pytest.raises(tk.ToolkitError, match="look like splits"):
            read(data)
    (tmp_path / "train.csv").write_text("file,label\na.png,forest\nb.png,sea\n")
    with pytest.raises(tk.ToolkitError, match=r"train\.csv may hold the labels"):
        read(tmp_path)
    assert read(tmp_path / "train.csv") == [("forest", 0), ("sea", 1)]
    assert read(saved(tmp_path / "vehicles", "bus/a.png", "train/b.png")) == [("bus", 0), ("train", 1)]


@pytest.mark.parametrize("split", ["", "train/"])
def test_the_user_says_which_of_several_folders_names_the_class(split, tmp_path):
    saved(tmp_path, f"{split}9001/ill/a.png", f"{split}9002/well/b.png")
    with pytest.raises(tk.ToolkitError, match="could be '9001' or 'ill'"):
        read(tmp_path)
    assert read(tmp_path, label_folder="inner") == [("ill", 0), ("well", 1)]
    assert read(tmp_path, label_folder="outer") == [("9001", 0), ("9002", 1)]


@pytest.mark.parametrize(("mode", "black", "white"), [("I;16", 1000, 1100), ("I", -1000, 0), ("F", 20.0, 45.0)])
def test_deep_pixels_are_scaled_by_one_stated_range(mode, black, white, tmp_path):
    for name, share in (("dark", 0.2), ("light", 0.6)):
        saved(tmp_path, f"{name}/a.tif", image=Image.new(mode, (16, 16), type(black)(black + share * (white - black))))
    with pytest.raises(tk.ToolkitError, match="--pixel-range"):
        read(tmp_path, skip_broken=True)
    assert read(tmp_path, pixel_range=(black, white)) == [("dark", 51), ("light", 153)]


def deep_colour_png(value):
    """One pixel. Pillow cannot write such a file."""
    pixels = zlib.compress(struct.pack(">B3H", 0, value, value, value))
    chunks = b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_an_image_that_would_lose_its_content_is_refused(tmp_path):
    saved(tmp_path / "icons", "a/a.png", "b/b.png", image=halves("LA", (255, 255), (255, 0)))
    with pytest.raises(tk.ToolkitError, match="white on a transparent background"):
        read(tmp_path / "icons")
    for name in "ab":  # 12 bits in each of three 16-bit channels
        (tmp_path / "colour" / name).mkdir(parents=True)
        (tmp_path / "colour" / name / "a.png").write_bytes(deep_colour_png(4095))
    with pytest.raises(tk.ToolkitError, match="16-bit colour"):
        read(tmp_path / "colour", pixel_range=(0, 4095))
    saved(tmp_path / "stacks", "a/a.tif", "b/b.tif")
    halves("L", 0, 9).save(tmp_path / "stacks/a/a.tif", save_all=True, append_images=[halves("L", 9, 0)])
    with pytest.raises(tk.ToolkitError, match="holds several images"):
        read(tmp_path / "stacks")


def test_images_are_mirrored_only_on_request(tmp_path):
    encoder = tk.ImageEncoder(
        tk.ImageSettings(eval_data=saved(tmp_path, "a/a.png", "b/b.png", image=halves("L", 0, 9)), preview=True)
    )
    example = tk.load_examples(encoder)[1][""][0]
    for augment, left in ((encoder.settings.augment, {0}), (["flip"], {0, 9})):
        objective = tk.ImageClassification(None, encoder.labels, encoder.task, augment=augment)
        assert {objective.image_of(objective.augment(example, seed)).getpixel((0, 0))[0] for seed in range(9)} == left
