"""Exports load in the first call that a user would try, and upload to a server that answers as the Hub does."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
import yaml
from markdown_it import MarkdownIt

import toolkit as tk
from tests.support import models, runs, tasks

IDS = torch.tensor([[3, 4, 5]])


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files.items()
        self.answer([{"type": "file", "path": n, "size": 1, "oid": hashlib.sha1(b).hexdigest()} for n, b in files])

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            self.answer({"url": f"{hub.address}/{hub.created['organization'] or 'me'}/{hub.created['name']}"})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"]} | plain for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path and hub.is_full:
            self.answer({"error": "The storage is full"}, 403)
        elif "/commit/" in self.path:
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    hub.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del hub.files[change["value"]["path"]]
            self.answer({"commitUrl": f"{hub.address}/me/run/commit/0", "commitOid": "0"})
        else:
            self.answer({})

    def answer(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.files, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
        # With telemetry, the client would keep one of this server's answers in the user's own cache.
        off = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (off | {"ENDPOINT": server.address, "HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def new_run(folder, **changes):
    settings = runs.settings(folder, **{"steps": 2} | changes)
    return tk.Run(models.shallow(), runs.TRAIN, tk.CausalLM(), settings, valid=runs.VALID)


def chat_model(**options):
    """It stops at the end of a turn already, so LoRA leaves its embeddings and generation config alone."""
    return tasks.decoder(eos_token_id=[tasks.EOS, 261], **options)


def assert_same_logits(loaded, trained, name="finetune"):
    torch.testing.assert_close(tasks.logits(name, loaded), tasks.logits(name, trained), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "task", "column"),
    [
        ("classify", "text-classification", "text"),
        ("images", "image-classification", "image"),
        ("tag", "token-classification", "tokens"),
    ],
)
def test_an_adapter_with_a_new_head_predicts_in_a_pipeline_as_in_its_run(name, task, column, tmp_path):
    tasks.run(name, tasks.workplace(name, tmp_path), lora_rank=2, steps=3)
    predict = transformers.pipeline(task, str(tmp_path / "run/model"), device="cpu")
    if name == "tag":
        assert_same_logits(predict.model, tasks.load(name, tmp_path / "run/adapter"), name)
        assert {token["entity"] for token in predict("ka lo mi", ignore_labels=[])} <= {"O", "B-X", "I-X"}
        return
    for line in tasks.read_jsonl(tmp_path / "run/predictions.jsonl"):
        expected = {"label": line["prediction"], "score": pytest.approx(line["probability"], abs=1e-5)}
        assert predict(str(tmp_path / "valid" / line[column]) if name == "images" else line[column])[0] == expected
    assert (tmp_path / "run/adapter/adapter_model.safetensors").exists()


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("build", "changes", "is_merged"),
    [
        (chat_model, {}, False),
        (chat_model, {"add_tokens": ["ka"]}, True),
        (tasks.decoder, {}, True),  # it has to learn a stop token
        (tasks.decoder, {"lora_targets": ["lm_head"]}, True),  # only its generation config changes
        (lambda: chat_model(**TIED), {"lora_targets": ["embed_tokens"]}, True),
        (lambda: chat_model(**TIED), {"lora_targets": ["lm_head"], "add_tokens": ["ka"]}, True),
        (chat_model, {"lora_targets": ["lm_head"], "add_tokens": ["ka"]}, True),
        (lambda: chat_model(hidden_size=64, intermediate_size=128), {"quantize": "nf4"}, True),
    ],
)
def test_a_language_model_with_lora_loads_as_it_was_trained(build, changes, is_merged, tmp_path, monkeypatch):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 3, "samples": 0, "lora_rank": 2, "learning_rate": 0.02}
    tasks.save_model("finetune", tmp_path / "base", build())
    trained, export = [], tk.Run.export
    monkeypatch.setattr(tk.Run, "export", lambda run, **options: trained.append(run.model) or export(run, **options))
    tasks.run("finetune", values | changes)
    loaded = transformers.pipeline("text-generation", str(tmp_path / "run/model"), device="cpu").model
    assert_same_logits(loaded, trained[0])
    assert {*loaded.generation_config.eos_token_id} == {tasks.EOS, 261}
    assert (tmp_path / "run/adapter").exists() == (tmp_path / "run/model/config.json").exists() == is_merged


@pytest.mark.hub
def test_a_chat_model_from_the_hub_is_exported_as_an_adapter_alone(tmp_path):
    values = {"data": tasks.records("finetune", 8), "steps": 1, "batch_size": 2, "samples": 0, "output_dir": tmp_path}
    tasks.run("finetune", values, model="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=2)
    assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["adapter_model.safetensors"]


def added(model, config, name="default"):
    model.add_adapter(config, name)
    return model


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "adapt",
    [
        added,
        lambda model, config: added(model, config, "mine"),
        lambda model, config: peft.inject_adapter_in_model(config, model),
        lambda model, config: peft.get_peft_model(model, config, "mine"),
    ],
)
def test_an_adapter_is_exported_however_it_was_added(adapt, merge, tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    model = adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), peft.LoraConfig(r=2))
    run = tk.Run(model, runs.TRAIN, tk.CausalLM(), runs.settings(tmp_path / "run", steps=3, learning_rate=0.05))
    run.fit()
    run.export(merge=merge)
    assert (tmp_path / "run" / ("adapter" if merge else "model") / "adapter_model.safetensors").exists()
    for folder in ["model", *["adapter"] * merge]:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / folder)
        torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits)


def test_weights_that_were_unfrozen_under_an_adapter_are_in_both_forms(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    run = tk.Run(model, runs.TRAIN, tk.CausalLM(), runs.settings(tmp_path / "run", steps=4, learning_rate=0.05))
    for batch in run:
        base.model.layers[0].requires_grad_(run.steps_done == 2)  # frozen again before the export
        run.step(batch)
    run.export()
    for kind, folder in ((transformers.AutoModelForCausalLM, "model"), (peft.AutoPeftModelForCausalLM, "adapter")):
        loaded = kind.from_pretrained(tmp_path / "run" / folder)
        torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits)


def test_a_merge_that_cannot_fit_in_memory_is_refused_before_training(tmp_path, monkeypatch):
    values = tasks.workplace("classify", tmp_path) | {"steps": 1, "lora_rank": 2}
    monkeypatch.setattr(transformers.PreTrainedModel, "num_parameters", lambda *_, **__: 10**15)
    with pytest.raises(tk.ToolkitError, match="--adapter-only"):
        tasks.run("classify", values)
    assert not (tmp_path / "run").exists()
    tasks.run("classify", values, adapter_only=True)
    assert [path.name for path in (tmp_path / "run").rglob("*.safetensors")] == ["adapter_model.safetensors"]


def test_a_multimodal_models_export_has_its_processor(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**shape, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(vision_config=vision, text_config=chat_model().config, image_token_index=260)
    models.build(transformers.LlavaForConditionalGeneration, config).save_pretrained(tmp_path / "base")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(images, tasks.chat_tokenizer(), patch_size=8).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    settings = runs.settings(tmp_path / "run", steps=1)
    tk.Run(model, runs.TRAIN, tk.CausalLM(), settings, tokenizer=tasks.chat_tokenizer()).fit()
    processor = transformers.pipeline("image-text-to-text", str(tmp_path / "run/model"), device="cpu").processor
    assert (processor.patch_size, processor.image_processor.size.shortest_edge) == (8, 16)


def test_the_card_has_the_scores_and_settings_as_text_and_no_local_folder(tmp_path):
    prefix = "```\n# <script>x</script> | [a](b)"
    folder = tmp_path / "`<b>run`"
    results = tasks.run("seq2seq", tasks.workplace("seq2seq", tmp_path), prefix=prefix, lora_rank=2, output_dir=folder)
    card = huggingface_hub.ModelCard.load(folder / "model/README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["accelerate-toolkit"]}
    assert str(tmp_path) not in card.content

    markdown = MarkdownIt().enable("table")
    (facts,) = (yaml.safe_load(part.content) for part in markdown.parse(card.content) if part.type == "code_block")
    assert (facts["scores"]["eval_bleu"], facts["settings"]["learning_rate"]) == (results["eval_bleu"], 3e-3)
    assert facts["settings"]["prefix"] == prefix
    assert (facts["settings"]["data"], facts["settings"]["eval_data"]) == (["train.jsonl"], ["valid.jsonl"])
    assert not any(tag in markdown.render(card.text) for tag in ("<script", "<b>", "<a "))


def test_hub_names_become_the_cards_links_and_an_architecture_is_no_base(tmp_path):
    from recipes import pretrain

    for kind, base in ((tk.RecipeSettings, "org/base"), (pretrain.Settings, None)):
        settings = kind(output_dir=tmp_path / str(base), steps=1, model="org/base", data=["org/text:clean", "a.txt"])
        tk.Run(models.llama(), runs.TRAIN, tk.CausalLM(), settings).fit()
        data = huggingface_hub.ModelCard.load(tmp_path / str(base) / "model/README.md").data
        assert (data.library_name, data.base_model, data.datasets) == ("transformers", base, ["org/text"])


def test_a_card_is_renewed_until_it_is_edited_and_then_outlives_everything(tmp_path):
    card = tmp_path / "model/README.md"
    new_run(tmp_path).fit()
    new_run(tmp_path, steps=3, allow_change=True).fit()
    assert "step: 3" in card.read_text()
    card.write_text(edited := card.read_text().replace("These weights", "My weights"))
    new_run(tmp_path, steps=3).fit()
    new_run(tmp_path, overwrite=True).fit()
    assert card.read_text() == edited


@pytest.mark.parametrize(("given", "name"), [(True, (None, "run")), ("team/mine", ("team", "mine"))])
def test_a_failed_upload_loses_nothing_and_the_same_command_then_uploads_the_export(given, name, hub, tmp_path):
    hub.files, hub.is_full = {"models/v1/model.safetensors": b"theirs"}, True
    with pytest.raises(tk.ToolkitError, match=r"Could not upload .*The storage is full.*The model is whole"):
        new_run(tmp_path / "run", push_to_hub=given).fit()
    exported = {path.name: path.read_bytes() for path in (tmp_path / "run/model").iterdir()}
    assert {"README.md", "model.safetensors", "config.json"} <= exported.keys()

    hub.is_full = False
    again = new_run(tmp_path / "run", push_to_hub=given)
    assert again.steps_done == 2
    again.fit()
    assert hub.files == exported | {"models/v1/model.safetensors": b"theirs"}
    assert (hub.created["organization"], hub.created["name"], hub.created["visibility"]) == (*name, "private")
    assert "push_to_hub" not in (tmp_path / "run/config.json").read_text()  # or a branch would replace the upload


def test_an_upload_has_only_the_exports_files_and_deletes_only_earlier_uploads(hub, tmp_path):
    values = tasks.workplace("finetune", tmp_path) | {"steps": 1, "samples": 0, "lora_rank": 2}
    tasks.save_model("finetune", tmp_path / "base", chat_model())
    tasks.run("finetune", values)
    export = tmp_path / "run/model"
    (export / "private.csv").write_text("secret")
    (export / "README.md").write_text("My card.")
    hub.files = {"config.json": b"theirs", "model-00001-of-00002.safetensors": b"theirs"}
    with pytest.raises(tk.ToolkitError, match=r"holds a config\.json that this run did not upload"):
        tasks.run("finetune", values, push_to_hub="me/run")
    assert len(hub.files) == 2
    del hub.files["config.json"]
    tasks.run("finetune", values, push_to_hub="me/run")
    assert "private.csv" not in hub.files
    assert hub.files["README.md"] == b"My card."
    assert hub.files["adapter_model.safetensors"] == (export / "adapter_model.safetensors").read_bytes()

    hub.files["adapter_model.safetensors"] = b"replaced by someone else"
    tasks.run("finetune", values, push_to_hub="me/run", merge_adapter=True)
    theirs = {"adapter_model.safetensors", "model-00001-of-00002.safetensors"}
    assert hub.files.keys() == {path.name for path in export.iterdir()} - {"private.csv"} | theirs


@pytest.mark.parametrize("is_relative", [False, True])
def test_no_local_path_is_uploaded_and_the_local_adapter_still_loads(is_relative, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = (Path() if is_relative else tmp_path) / "our clients/acme"
    folder.mkdir(parents=True)
    values = tasks.workplace("grpo", folder) | {"steps": 2, "samples": 0, "lora_rank": 2, "push_to_hub": "me/run"}
    model = tasks.writer(eos_token_id=[tasks.EOS, 261])
    model.config.made_from = {"_name_or_path": "/home/acme/encoder"}
    tasks.save_model("grpo", folder / "base", model)
    more = tasks.write_jsonl(folder / "more.jsonl", tasks.records("grpo", 9, seed=2))
    tasks.run("grpo", values, data=[values["data"], more], weights=[1, 1], tokenizer=folder / "base")
    assert [name for name, content in hub.files.items() if b"acme" in content or b"clients" in content] == []
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] is None
    export = (folder / "run/model").resolve()
    monkeypatch.chdir("/")
    assert transformers.AutoModelForCausalLM.from_pretrained(export).peft_config


@pytest.mark.parametrize(("name", "message"), [("a/b/c", "a name such as user/model"), ("me/fine", "needs a token")])
def test_an_upload_that_cannot_work_is_refused_before_training(name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    with pytest.raises(tk.ToolkitError, match=message):
        new_run(tmp_path / "run", push_to_hub=name)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("", False),
        ("--push-to-hub", True),
        ("--push_to_hub False", False),
        ("--push_to_hub a/b", "a/b"),
        ("--push-to-hub --no-push-to-hub", False),
    ],
)
def test_the_flag_takes_a_name_or_none(flags, value):
    assert tk.parse_settings(tk.Settings, flags.split()).push_to_hub == value
