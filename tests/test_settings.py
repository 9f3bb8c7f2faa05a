import copy
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import toolkit as tk
from toolkit.settings.fields import describe, values_of


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("steps", "1e3", 1000),
        ("steps", "10_000", 10000),
        ("steps", np.int64(7), 7),
        ("seed", str(2**62 + 1), 2**62 + 1),
        ("learning_rate", "3e-4", 0.0003),
        ("warmup", 100, 100.0),
        ("betas", "0.8,0.9", (0.8, 0.9)),
        ("betas", [0.8, "0.9"], (0.8, 0.9)),
        ("optimizer", " AdamW", "adamw"),
        ("output_dir", Path("a/b"), "a/b"),
        ("data", "one.txt", ["one.txt"]),
        ("data", (Path("a"), "b"), ["a", "b"]),
        ("data", None, []),
        ("model", "folder/", "folder"),
        ("delimiter", "TAB", "\t"),
        ("delimiter", r"\t", "\t"),
        ("delimiter", "\t", "\t"),
    ],
)
def test_a_value_is_brought_to_its_fields_type(name, given, expected):
    value = getattr(tk.RecipeSettings(**{name: given}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batch_size": 0}, "--batch-size must be at least 1, not 0"),
        ({"batch_size": 2.5}, "--batch-size must be a whole number"),
        ({"batch_size": True}, "--batch-size must be a whole number"),
        ({"batch_size": None}, "--batch-size must be a whole number"),
        ({"steps": 10**400}, "--steps must be a whole number"),
        ({"learning_rate": "nan"}, "--learning-rate must be a number"),
        ({"learning_rate": "0,001"}, "--learning-rate must be a number"),
        ({"schedule": "cos"}, "--schedule must be one of wsd, cosine, linear, constant"),
        ({"compile": "false"}, "--compile must be true or false"),
        ({"betas": [0.9]}, "--betas takes 2 values, not 1"),
        ({"betas": [0.9, 1]}, "--betas must be below 1"),
        ({"steps": 1, "epochs": 1}, "--steps or --epochs, not both"),
        ({"epochs": 0}, "--epochs must be above 0"),
        ({"warmup": 2.5}, "--warmup is a whole number of steps or a share"),
        ({"min_lr_ratio": 2}, "--min-lr-ratio"),
        ({"dropout": 1}, "--dropout must be below 1"),
        ({"output_dir": ""}, "--output-dir is empty"),
        ({"delimiter": ";;"}, "--delimiter is one character"),
        ({"model": ["a"]}, "--model must be a string"),
    ],
)
def test_a_wrong_value_is_refused_by_its_flags_name(values, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.RecipeSettings(**values)


def test_settings_share_no_list():
    first = tk.RecipeSettings()
    first.data.append("a")
    replace(first).data.append("b")
    assert (first.data, tk.RecipeSettings().data) == (["a"], [])


def test_a_new_default_keeps_the_fields_help_limit_and_kind():
    @dataclass(kw_only=True)
    class Mine(tk.Settings):
        batch_size: int = 4
        seed: int = tk.setting(1, "Mine.")

    assert values_of(Mine(), "identity") == {"seed": 1, "batch_size": 4, "optimizer": "adamw", "embedding_lr_ratio": 1}
    assert describe(Mine)["batch_size"][1]["help"].startswith("Examples per training step")
    with pytest.raises(tk.ToolkitError, match="at least 1"):
        Mine(batch_size=0)


def test_what_applies_to_one_launch_is_an_action():
    expected = {"stop_after", "allow_change", "overwrite", "prepare_only", "eval_only", "profile"}
    expected |= {"push_to_hub", "final_eval_limit", "scores_held_out"}
    assert values_of(tk.RecipeSettings(), "action").keys() == expected


@pytest.mark.parametrize(
    "rows", [[{"text": "a"}], [[{"role": "user", "content": "a"}]], pd.DataFrame({"text": ["a"]})], ids=range(3)
)
def test_data_given_from_python_survives_copies_and_is_saved_as_a_description(rows):
    settings = tk.RecipeSettings(data=rows, eval_data=[rows, "a.csv"])
    again = replace(replace(settings))
    assert again == settings != replace(settings, data=copy.copy(rows))
    assert [source.rows is rows for source in (*again.data, again.eval_data[0])] == [True, True]
    assert len(pickle.loads(pickle.dumps(settings)).data[0].rows) == 1
    (saved,) = values_of(settings, "free")["data"]
    assert (type(saved), saved) == (str, f"<{type(rows).__name__} of 1 row, given from Python>")


def test_a_default_that_python_would_ignore_is_refused():
    class Undecorated(tk.Settings):
        learning_rate: float = 0.5

    @dataclass(kw_only=True)
    class Untyped(tk.Settings):
        learning_rate = 0.5

    for cls, advice in ((Undecorated, "@dataclass"), (Untyped, "Give it a type")):
        with pytest.raises(tk.ToolkitError, match=f"learning_rate would be ignored.*{advice}"):
            cls()


def test_a_runs_folder_as_the_model_points_to_its_export(tmp_path):
    (tmp_path / ".toolkit-run.json").touch()
    with pytest.raises(tk.ToolkitError, match=f"Its export is {tmp_path}/model"):
        tk.RecipeSettings(model=tmp_path)
