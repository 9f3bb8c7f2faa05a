"""`speech.py` against plain transformers on one unpadded clip at a time, its promise, and what it refuses."""

import csv
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers

import toolkit as tk
from recipes import speech as recipe
from recipes.speech import CTCEncoder, Settings, error_rates, read_audio
from tests.support import plain, speech
from tests.support.processes import launch
from tests.support.speech import run, workplace
from tests.support.tasks import read_jsonl


def clips(folder):
    with (folder / "metadata.csv").open() as file:
        return [(soundfile.read(folder / name, dtype="float32")[0], text) for name, text in list(csv.reader(file))[1:]]


def plain_loss(folder, data):
    """transformers' own loss for each clip alone, summed and divided by the number of targets."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    is_whisper = isinstance(processor, transformers.WhisperProcessor)
    auto = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
    model = auto.from_pretrained(folder)
    total = count = 0
    for audio, text in clips(data):
        inputs = processor.feature_extractor(audio, sampling_rate=16000, return_tensors="pt")
        if is_whisper:
            targets = [*processor.tokenizer.encode(f" {text}", add_special_tokens=False), speech.EOS]
            given = [speech.START, speech.GERMAN, speech.TRANSCRIBE, speech.NO_TIMESTAMPS, *targets[:-1]]
            labels = torch.tensor([[-100] * 3 + targets])
            total += model(**inputs, decoder_input_ids=torch.tensor([given]), labels=labels).loss * len(targets)
        else:
            targets = processor.tokenizer.encode(text.upper())
            total += model(**inputs, labels=torch.tensor([targets])).loss  # The config's reduction is the sum.
        count += len(targets)
    return (total / count).item()


def piped(folder, data):
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    return [pipeline(audio)["text"].strip() for audio, _ in clips(data)]


def predicted(folder):
    return [line["prediction"] for line in read_jsonl(folder / "predictions.jsonl")]


@pytest.mark.parametrize(("kind", "lora_rank"), [("whisper", 2), ("group norm", 2), ("layer norm", None)])
def test_losses_and_transcripts_are_those_of_plain_transformers(kind, lora_rank, tmp_path):
    values = workplace(kind, tmp_path) | {"lora_rank": lora_rank, "batch_size": 7, "micro_batch_size": 3, "dropout": 0}
    results = run(values)
    folder = tmp_path / "run"
    assert plain.logged(folder)[1] == pytest.approx(plain_loss(values["model"], values["data"]), rel=1e-5)
    assert results["eval_loss"] == pytest.approx(plain_loss(folder / "model", values["eval_data"]), rel=1e-5)
    assert results["eval_loss"] < plain_loss(values["model"], values["eval_data"])

    expected = piped(folder / "model", values["eval_data"])  # It is told no language.
    assert len(set(expected)) > 1
    assert predicted(folder) == expected
    rates = error_rates(expected, [text for _, text in clips(values["eval_data"])])
    assert {name: results[f"eval_{name}"] for name in rates} == rates

    export = {"model": folder / "model", "precision": "fp32"}
    scored = run(export, eval_only=True, eval_data=values["eval_data"], output_dir=tmp_path / "scored")
    assert scored["eval_loss"] == pytest.approx(results["eval_loss"], rel=1e-5)
    (values["eval_data"] / "metadata.csv").unlink()
    run(export, predict=values["eval_data"], output_dir=tmp_path / "predicted")
    assert predicted(tmp_path / "predicted") == expected


@pytest.mark.parametrize("kind", ["whisper", "group norm"])
def test_a_resumed_run_is_bit_identical_with_specaugment_and_layerdrop(kind, tmp_path):
    values = workplace(kind, tmp_path)
    expected = run(values, output_dir=tmp_path / "unbroken")
    assert run(values, stop_after=2) == {}
    np.random.seed(1)
    moved = shutil.move(values["data"], tmp_path / "moved")
    assert run(values, data=moved) == expected
    plain.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    run(values, data=moved, spec_augment=False, stop_after=1, output_dir=tmp_path / "unmasked")
    assert plain.logged(tmp_path / "unmasked")[1] != plain.logged(tmp_path / "run")[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", speech.MODELS)
def test_process_count_and_micro_batch_size_do_not_change_the_run(kind, tmp_path):
    """With noise, the processes skip different layers. Its draws follow the micro-batch, as dropout's do."""
    values = workplace(kind, tmp_path)
    quiet = {"dropout": 0, "micro_batch_size": 1}
    layouts = {"noisy": {}, "same bits": {"deterministic": True}, "quiet": quiet, "sharded": quiet | {"shard": True}}
    launch(2, speech.run_each, [values | own | {"output_dir": tmp_path / name} for name, own in layouts.items()])
    run(values, deterministic=True, output_dir=tmp_path / "one noisy")
    run(values, dropout=0, micro_batch_size=5, output_dir=tmp_path / "one quiet")
    plain.assert_same_run(tmp_path / "same bits", tmp_path / "one noisy")
    for two, one in [("noisy", "one noisy"), ("quiet", "one quiet"), ("sharded", "one quiet")]:
        plain.assert_same_run(tmp_path / two, tmp_path / one, tolerance=1e-5)
        assert predicted(tmp_path / two) == predicted(tmp_path / one)


def test_error_rates_are_sums_over_the_set_of_normalised_texts():
    rates = error_rates(["It\u2019s one, two: four", "", "5 दिन"], ["its ONE two three.", "no", "5% दीन"])
    assert rates == pytest.approx({"wer": (1 + 1 + 2) / (4 + 1 + 2), "cer": (5 + 2 + 2) / (17 + 2 + 6)})


@pytest.mark.parametrize(
    ("found", "true"),
    [
        ("你好世界", "“你好\uff0c世界。”"),
        ("コーヒーください", "コーヒー、ください。"),
        ("istanbul \u0131rmak", "İstanbul, Irmak"),
        ("i think so", "I think—so"),
        ("collegi", "col·legi"),
    ],
)
def test_case_and_punctuation_are_no_errors_in_any_script(found, true):
    assert error_rates([found], [true]) == {"wer": 0, "cer": 0}


def test_common_voice_is_read_as_it_is_downloaded(tmp_path, capsys):
    (tmp_path / "tr/clips").mkdir(parents=True)
    header = "client_id\tpath\tsentence_id\tsentence\tsentence_domain\tup_votes\tdown_votes\taccents\tlocale\n"
    for number, name in enumerate(["train", "dev", "test", "validated", "invalidated", "other"]):
        soundfile.write(tmp_path / f"tr/clips/{name}.mp3", np.full(48000, number / 10), 48000)
        row = f'ab12\t{name}.mp3\tcd34\t"Irmak" İzmir\u2019de.\t\t2\t0\t\ttr\n'
        (tmp_path / f"tr/{name}.tsv").write_text(header + row, encoding="utf-8")
    model = speech.save_ctc(tmp_path / "base", transformers.Wav2Vec2ForPreTraining)
    speech.save_alphabet(tmp_path / "alphabet", "adeikmrz\u0131")
    run({"model": model, "tokenizer": tmp_path / "alphabet"}, data=tmp_path / "tr", preview=True)
    shown = capsys.readouterr()
    assert "train.mp3 (1.00 s)\n⟦\u0131rmak izmirde⟧" in shown.out
    assert "scoring on dev.tsv" in shown.out
    assert "left out" not in shown.err


def test_whole_files_are_not_taken_for_cut_ones(tmp_path):
    for name in ("a.wav", "a.flac", "a.ogg", "a.mp3"):
        soundfile.write(tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 16000), 16000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "piped.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:])  # It does not know its size.
    constant = {"bitrate_mode": "CONSTANT", "compression_level": 0}
    soundfile.write(tmp_path / "bare.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 48000, **constant)
    (tmp_path / "bare.mp3").write_bytes((tmp_path / "bare.mp3").read_bytes()[960:])  # The first frame is the header.
    files = [{"audio": str(path)} for path in tmp_path.iterdir()]
    settings = Settings(model=speech.save_ctc(tmp_path / "base"), predict=files, preview=True)
    examples = tk.load_examples(CTCEncoder(tk.Pretrained(settings, "speech")))[1][""]
    assert [example["input"]["samples"] for example in examples] == pytest.approx([16000] * 6, abs=800)


def test_whisper_predicts_in_bf16_what_it_scores_and_is_not_cut_short(tmp_path):
    values = workplace("whisper", tmp_path)
    model = {"model": values["model"], "language": "de", "precision": "bf16", "num_beams": 2, "micro_batch_size": 1}
    run(model, eval_data=values["eval_data"], eval_only=True, output_dir=tmp_path / "scored")
    generation = transformers.GenerationConfig.from_pretrained(values["model"], max_new_tokens=2)
    generation.save_pretrained(values["model"])
    run(model, predict=values["eval_data"], output_dir=tmp_path / "predicted")
    assert predicted(tmp_path / "predicted") == predicted(tmp_path / "scored")
    assert max(map(len, predicted(tmp_path / "scored"))) > 2


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--help", 0, "Fine-tune a speech recogniser"),
        ("--num-beams=0", 1, "Error: --num-beams must be at least 1, not 0."),
        ("--data=clips", 1, "Error: speech.py needs jiwer. Install it with: pip install soundfile jiwer"),
    ],
)
def test_help_wrong_flags_and_missing_packages_are_answered_without_torch(flag, status, message):
    code = "import runpy, sys; sys.modules.update(torch=None, jiwer=None); "
    code += f"runpy.run_path({recipe.__file__!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, flag], capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_stored_audio_is_mixed_down_and_resampled(tmp_path):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)

    # The second channel is too high for 16 kHz, so it must vanish and not fold down.
    soundfile.write(tmp_path / "stereo.flac", 0.8 * np.stack([tone(440, 44100), tone(12000, 44100)], 1), 44100)
    stored = {"bytes": (tmp_path / "stereo.flac").read_bytes(), "path": "gone.flac"}
    table = datasets.Dataset.from_dict({"audio": [stored], "sentence": ["One, two!"]})
    settings = Settings(
        model=speech.save_ctc(tmp_path / "base"), eval_data=table.cast_column("audio", datasets.Audio()), preview=True
    )
    encoder = CTCEncoder(tk.Pretrained(settings, "speech"))
    (example,) = tk.load_examples(encoder)[1][""]
    np.testing.assert_allclose(read_audio(example["audio"], 16000)[50:-50], 0.4 * tone(440, 16000)[50:-50], atol=2e-3)
    assert encoder.show(example).endswith("(0.50 s)\n⟦ONE TWO⟧")


def test_a_model_with_no_head_gets_one_for_the_given_alphabet(tmp_path):
    values = workplace("group norm", tmp_path) | {"steps": 1, "lora_rank": 2, "dropout": 0}
    speech.save_alphabet(tmp_path / "alphabet", "efhinorstw'")
    with pytest.raises(tk.ToolkitError, match="has a head for its own alphabet"):
        run(values, tokenizer=tmp_path / "alphabet")
    values["model"] = speech.save_ctc(tmp_path / "headless", transformers.Wav2Vec2ForPreTraining)
    with pytest.raises(tk.ToolkitError, match=r"has no tokenizer.*--tokenizer"):
        run(values)
    with pytest.raises(tk.ToolkitError, match=r"has no tokenizer.*--tokenizer"):  # A Hub id is loaded in this way.
        run(values, tokenizer=values["model"])
    results = run(values, tokenizer=tmp_path / "alphabet")
    assert transformers.AutoModelForCTC.from_pretrained(tmp_path / "run/model").lm_head.out_features == 16
    assert predicted(tmp_path / "run") == piped(tmp_path / "run/model", values["eval_data"])
    adapter = {"model": tmp_path / "run/adapter", "eval_data": values["eval_data"], "precision": "fp32"}
    assert run(adapter, eval_only=True)["eval_loss"] == pytest.approx(results["eval_loss"], rel=1e-5)


def test_a_row_that_does_not_fit_is_refused_by_its_line_or_skipped(tmp_path, capsys):
    whisper = {"model": speech.save_whisper(tmp_path / "whisper"), "language": "de"}
    ctc = {"model": speech.save_ctc(tmp_path / "ctc")}
    for name, samples in {"good": 1360, "long": 16001, "tiny": 300, "empty": 0}.items():  # 1,360 samples are 4 frames.
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(samples), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(2000, np.nan), 16000, "FLOAT")
    (tmp_path / "corrupt.wav").write_bytes(b"RIFF" + bytes(99))
    cuts = []
    for name in ("cut.wav", "cut.flac", "cut.ogg", "cut.mp3"):
        soundfile.write(tmp_path / name, np.random.default_rng(0).uniform(-0.5, 0.5, 160000), 16000)
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
        cuts.append((ctc, f"{name},a", rf"cannot decode {name}: \w"))
    # Its bit rate falls after the noise, so without its header soundfile takes it for a much shorter clip.
    soundfile.write(tmp_path / "bare.mp3", np.pad(np.random.default_rng(0).uniform(-1, 1, 9000), (0, 200000)), 48000)
    content = (tmp_path / "bare.mp3").read_bytes()
    (tmp_path / "bare.mp3").write_bytes(content[content.index(content[:2], 100) :])
    cases = [
        *cuts,
        (ctc, "bare.mp3,a", "cannot decode bare.mp3: .* gives no length"),
        (whisper, "missing.wav,a", r"cannot read .*missing\.wav"),
        (whisper, ",a", "the row has 0 audio files"),
        (whisper, "corrupt.wav,a", r"cannot decode corrupt\.wav"),
        (whisper, "empty.wav,a", r"empty\.wav has no samples"),
        (whisper, "nan.wav,a", r"nan\.wav has .* not finite"),
        (whisper, "long.wav,a", "the clip lasts 1.00006 seconds, and the model hears only 1"),
        (whisper, "good.wav," + "a" * 19, "the transcript has 25 tokens, and --max-length is 24"),
        (ctc, "tiny.wav,a", ".* less than one frame"),
        (ctc, "good.wav,noon", "the transcript needs 5 frames, and the clip has only 4"),
        (ctc, "good.wav,é 5%", "the model's alphabet lacks '%', '5', 'É'"),
    ]
    table = tmp_path / "clips.csv"
    for model, row, message in cases:
        table.write_text(f"audio,text\ngood.wav,Off.\n{row}\n", encoding="utf-8")
        with pytest.raises(tk.ToolkitError, match=rf"clips\.csv, line 3: {message}"):
            run(model, eval_data=table, preview=True)
    run(whisper, eval_data=table, preview=True)
    assert "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>⟦ Off.<|endoftext|>⟧" in capsys.readouterr().out
    results = run(ctc, eval_data=table, eval_only=True, skip_broken=True)
    assert (results["eval_examples"], results["eval_dropped"]) == (1, 1)
    assert np.isfinite(results["eval_loss"])  # OFF needs all of its clip's frames.


def test_a_language_must_be_one_that_the_model_has(tmp_path, capsys):
    values = workplace("whisper", tmp_path) | {"preview": True}
    english = speech.save_whisper(tmp_path / "english", multilingual=False)
    cases = [
        ({"language": None}, "is multilingual. Give --language one of de, en"),
        ({"language": "French"}, "lacks the language 'French'"),
        ({"model": english}, "knows only English"),
        ({"model": speech.save_ctc(tmp_path / "ctc")}, "no language token"),
    ]
    for changes, message in cases:
        with pytest.raises(tk.ToolkitError, match=message):
            run(values | changes)
    run(values, model=english, language="en")
    assert "<|startoftranscript|><|notimestamps|>⟦" in capsys.readouterr().out
    run(values, model=english, language="en", preview=False, steps=1)
    assert predicted(tmp_path / "run") == piped(tmp_path / "run/model", values["eval_data"])
