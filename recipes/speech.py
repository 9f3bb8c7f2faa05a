"""Fine-tune a speech recogniser on clips and their transcripts: Whisper, or a CTC model such as wav2vec2.

    pip install soundfile jiwer
    accelerate launch recipes/speech.py --data clips/ --language en
    accelerate launch recipes/speech.py --data clips/ --model facebook/wav2vec2-base-960h

Add --preview to see the transcripts as the model will. Running the same command again resumes.
"""

from dataclasses import dataclass, replace
from typing import Any

import toolkit as tk


@dataclass(kw_only=True)
class Settings(tk.FinetuneSettings):
    UNUSED = ("add_tokens", "special_tokens")

    model: str = "openai/whisper-tiny"
    output_dir: str = "runs/speech"
    batch_size: int = 16
    eval_limit: int | None = 256  # Generating is slow.
    audio_column: str | None = tk.setting(None, "Column of paths or stored audio. Default: detected.")
    language: str | None = tk.setting(None, "Language that Whisper transcribes, such as de or German.", kind="identity")
    spec_augment: bool | None = tk.setting(
        None, "Mask parts of each clip in training. Default: as the model's config says.", kind="identity"
    )
    num_beams: int = tk.setting(1, "Beams in Whisper's search.", at_least=1)
    skip_broken: bool = tk.setting(False, "Leave out the rows that cannot be read or do not fit the model.")

    def defaults(self) -> dict[str, Any]:
        return {"learning_rate": 5e-4 if self.lora_rank else 3e-5, "epochs": 3}


if __name__ == "__main__":
    tk.check_command(Settings)  # This answers --help and reports a mistake at once, before the slow imports below.

import glob
import os
import unicodedata
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import pairwise
from unittest.mock import patch

try:
    import jiwer
    import soundfile
except ModuleNotFoundError as error:
    raise SystemExit(f"Error: speech.py needs {error.name}. Install it with: pip install soundfile jiwer") from error

import numpy as np
import regex
import torch
import torch.nn.functional as F
from scipy.signal import resample_poly
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

IGNORED = -100


def whisper_loss(logits: Tensor, targets: Tensor) -> tk.Loss:
    """Return each clip's summed cross-entropy and its number of targets. The prompt and the padding are not targets.

    logits: [batch, length, vocabulary]. targets: [batch, length]. The run divides once, by the whole batch's count.
    """
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return tk.Loss(sums=losses.view_as(targets).sum(1), counts=(targets != IGNORED).sum(1))


def ctc_loss(logits: Tensor, targets: Tensor, frames: list[int], lengths: list[int], blank: int) -> tk.Loss:
    """Return each transcript's negative log-likelihood over all alignments, and its number of characters.

    logits: [batch, frames, alphabet]. targets: [batch, length]. `frames` and `lengths` are the sizes without padding.
    """
    log_probs = logits.float().log_softmax(-1).transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # CUDA has no deterministic kernel for this gradient.
        log_probs = log_probs.cpu()
    sums = F.ctc_loss(log_probs, targets.to(log_probs.device), frames, lengths, blank, "none")  # type: ignore[arg-type]
    return tk.Loss(sums=sums.to(logits.device), counts=(targets != blank).sum(1))


def main(settings: Settings, model: Any = None, processor: Any = None) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished. A given `model` is used as it is."""
    with tk.Job(settings, model) as job:
        base = tk.Pretrained(job.settings, "speech", model, processor)
        settings, config = base.settings, base.config
        encoder: WhisperEncoder | CTCEncoder
        if config.model_type == "whisper":
            encoder = WhisperEncoder(base)
            objective: Transcription = Whisper(base, encoder.prompt)
        elif hasattr(config, "conv_stride") and not config.is_encoder_decoder:
            encoder = CTCEncoder(base)
            objective = CTC(base)
        else:
            raise tk.ToolkitError(f"--model is a {config.model_type}. Give Whisper, or a model of wav2vec2's family.")
        train, valid = job.load_examples(encoder)  # --preview ends here.

        choose_noise(config, settings)
        model = base.load(job.accelerator)
        encoder.configure(model)

        # --predict and --eval-only end here.
        run = job.start(model, train, objective, valid=valid, tokenizer=base.processor)
        for batch in run:
            run.step(batch)
            if run.every(settings.eval_every):
                run.evaluate()
            if run.every(settings.save_every):
                run.save()
        if run.finished:
            run.export(merge=settings.merge_adapter)
    return job.results


def choose_noise(config: Any, settings: Settings) -> None:
    """Apply --spec-augment. `--dropout 0` turns off SpecAugment and LayerDrop too, since they are noise of its kind."""
    if settings.dropout == 0:
        config.update({name: 0.0 for name in config.to_dict() if name.endswith("layerdrop")})
    if settings.dropout == 0 or settings.spec_augment is not None:
        config.apply_spec_augment = bool(settings.spec_augment)


# Text and scores

SPOKEN = "#%&@"  # Unicode counts these as punctuation.
IN_WORDS = "'\u2019\u00b7\u05f3\u05f4\u055b\u055c\u055e"  # Apostrophes, and marks of Catalan, Hebrew and Armenian.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc]"
JOINING = regex.compile(rf"[{IN_WORDS}]|(?<={UNSPACED}\p{{P}}*)\p{{P}}|\p{{P}}(?=\p{{P}}*{UNSPACED})")
DOTLESS_I = "\u0131"  # A language that has this letter, such as Turkish, pairs the cases of I in its own way.


def error_rates(predictions: list[str], references: list[str]) -> dict[str, float]:
    """Return the edits over the references' length, in words and in characters. Both are summed over the whole set."""
    pairs = list(zip(references, predictions, strict=True))
    true = [normalize(reference, DOTLESS_I in reference + prediction) for reference, prediction in pairs]
    found = [normalize(prediction, DOTLESS_I in reference + prediction) for reference, prediction in pairs]
    return {"wer": jiwer.wer(true, found), "cer": jiwer.cer(true, found)}


def normalize(text: str, is_turkic: bool = False) -> str:
    """Return the text as it is scored: in lower case, and without punctuation."""
    return without_punctuation(lower(unicodedata.normalize("NFKC", text), is_turkic).casefold())


def lower(text: str, is_turkic: bool) -> str:
    return text.replace("I", DOTLESS_I if is_turkic else "i").replace("İ", "i").lower()


def without_punctuation(text: str, kept: Container[str] = ()) -> str:
    """Replace each mark with a space, or with nothing if it is part of a word or is in Chinese or Japanese."""

    def replacement(mark: Any) -> str:
        if mark[0] in SPOKEN or mark[0] in kept:
            return mark[0]
        return "" if JOINING.match(text, mark.start()) else " "

    return " ".join(regex.sub(r"\p{P}", replacement, text).split())


# Clips, for both kinds of model

AUDIO_NAMES = "audio", "file_name audio_filepath audio_path", "path file filename"
TEXT_NAMES = "text transcription transcript sentence"
SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
Example = Mapping[str, Any]
Tell = Callable[[str], None]


def read_audio(file: Mapping[str, str], rate: int) -> np.ndarray:
    """Return the mean of the file's channels, at `rate` samples a second."""
    with tk.open_file(file) as stream, soundfile.SoundFile(stream) as sound:
        samples = sound.read(dtype="float32", always_2d=True)
        if is_cut_off(stream, sound, len(samples)):
            raise EOFError("the file is cut off, or is an MP3 whose header gives no length.")
        return resample_poly(samples.mean(1), rate, sound.samplerate)


def is_cut_off(stream: Any, sound: Any, decoded: int) -> bool:
    """Return whether only the beginning of a clip was decoded, which soundfile reports only for FLAC."""
    stopped_at = stream.tell()
    stream.seek(0)
    content = stream.read()
    if sound.format == "MP3":
        if regex.search(rb"(Xing|Info)\x00{3}", content):  # This header gives the length.
            return sound.frames - decoded > sound.samplerate / 10
        return len(content) - stopped_at > 4096  # soundfile stops at an estimate, which can be far too short.
    if sound.format == "OGG":  # A page has 27 bytes of header, and then the sizes of its segments.
        page = content[content.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    # A WAV that was written to a pipe claims 2 or 4 GiB, and some programs count the header as data.
    sizes = regex.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)
    return sizes is not None and int(sizes[2]) + 100 < int(sizes[1]) < 2**30


class ClipEncoder(tk.Encoder):
    """Makes examples with the `audio` file, its number of `samples` and `frames`, the `text`, and its `labels`.

    Each clip is decoded once, to check it. Neither a clip nor a transcript is ever cut.
    """

    settings: Settings
    file_parts = ("audio",)

    def __init__(self, base: tk.Pretrained) -> None:
        super().__init__(base.tokenizer, base.settings)
        self.rate = base.processor.feature_extractor.sampling_rate

    def frames(self, row: Any, samples: int) -> int:
        """Return the length of the encoder's output for a clip, or refuse a clip that the model cannot take."""
        raise NotImplementedError

    def labels(self, row: Any, frames: int, tell: Tell) -> list[int]:
        """Return the ids of the row's transcript, or refuse a transcript that the model cannot write."""
        raise NotImplementedError

    def tables(self, settings: Any) -> Any:
        """Let --predict also name audio files, or folders that hold nothing else."""
        files = []
        for name in map(os.path.expanduser, settings.eval_data if settings.predict else []):
            inside = glob.glob(f"{glob.escape(name)}/**", recursive=True)
            files += sorted(filter(os.path.isfile, inside)) or [name]
        if files and all(file.lower().endswith(SUFFIXES) for file in files):
            settings = replace(settings, eval_data=[{"audio": file} for file in files])
        return super().tables(settings)

    def detect(self, columns: Any) -> Mapping[str, str | None]:
        audio = columns.require("--audio-column", self.settings.audio_column, *AUDIO_NAMES)
        text = columns.require("--text-column", self.settings.text_column, TEXT_NAMES, beside=[audio])
        return {"audio": audio, "transcript": text}

    def detect_input(self, columns: Any) -> Mapping[str, str | None]:
        return {"audio": columns.sole("--audio-column", self.settings.audio_column, *AUDIO_NAMES)}

    def encode(self, row: Any, tell: Tell) -> Iterator[tk.Encoded]:
        if not normalize(row.text("transcript")):
            tell("records dropped because their transcript has no words")
            return
        try:
            clip = self._clip(row)
            labels = self.labels(row, clip["frames"], tell)
            if len(labels) > self.max_length:
                raise row.error(f"the transcript has {len(labels):,} tokens, and --max-length is {self.max_length:,}.")
        except tk.ToolkitError as error:
            self._skip_or_raise(error, tell)
        else:
            yield tk.Encoded(clip | {"text": row.text("transcript"), "labels": labels}, clip["audio"]["digest"])

    def encode_input(self, row: Any, tell: Tell) -> dict[str, Any] | None:
        try:
            return self._clip(row)
        except tk.ToolkitError as error:
            self._skip_or_raise(error, tell)
            return None

    def _clip(self, row: Any) -> dict[str, Any]:
        files = self.files(row)
        if len(files) != 1:
            raise row.error(f"the row has {len(files)} audio files, and needs one.")
        try:
            audio = read_audio(files[0], self.rate)
        except (soundfile.LibsndfileError, EOFError) as error:
            cause = getattr(error, "error_string", error) or "the file is damaged."
            raise row.error(f"cannot decode {files[0]['name']}: {cause}") from error
        if not len(audio) or not np.isfinite(audio).all():
            raise row.error(f"{files[0]['name']} has no samples, or some that are not finite.")
        return {"audio": files[0], "samples": len(audio), "frames": self.frames(row, len(audio))}

    def _skip_or_raise(self, error: Exception, tell: Tell) -> None:
        if not self.settings.skip_broken:
            raise tk.ToolkitError(f"{error} To leave out such rows, give --skip-broken.") from error
        tell("records dropped because they cannot be read or do not fit the model")

    def input_tokens(self, encoded: tk.Encoded) -> Any:
        return encoded.group  # Copies of one file fall on one side of the held-out split.

    def length(self, example: Example) -> int:
        return example["frames"]

    def _name(self, example: Example) -> str:
        return f"{example['audio']['name']} ({example['samples'] / self.rate:.2f} s)"


class Transcription(tk.Objective):
    """Reads each clip as its batch is made, and scores the transcripts that the model writes in evaluation."""

    def __init__(self, base: tk.Pretrained) -> None:
        self.extractor = base.processor.feature_extractor
        self.tokenizer = base.tokenizer
        self.scorer = tk.Scorer(error_rates, base.settings.metric)

    def inputs(self, examples: list[Any], **options: Any) -> dict[str, Tensor]:
        rate = self.extractor.sampling_rate
        clips = [read_audio(example["audio"], rate) for example in examples]
        with torch.autocast("cpu", enabled=False):  # `predict` runs under autocast, and a spectrogram needs fp32.
            return dict(self.extractor(clips, sampling_rate=rate, return_tensors="pt", **options))

    def length(self, example: Any) -> int:
        return example["frames"]

    def check(self, model: Any, data: Any) -> None:
        self.scorer.rehearse([data[0]["text"]])

    def metrics(self, scores: tk.Scores) -> dict[str, float]:
        return self.scorer(scores.predictions["found"], scores.predictions["true"])

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        return {"audio": example["audio"]["name"], "text": example["text"], "prediction": prediction["found"]}


def pad(rows: list[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


# Whisper


class WhisperEncoder(ClipEncoder):
    """The `labels` begin with the `prompt` that generation starts from, which names the `language`."""

    def __init__(self, base: tk.Pretrained) -> None:
        super().__init__(base)
        self.window = base.processor.feature_extractor.n_samples
        self.positions = base.config.max_source_positions
        generation = base.generation_config()
        given = self.settings.language or getattr(generation, "language", None)  # An export has its language.
        code = given and TO_LANGUAGE_CODE.get(given.lower(), given.lower().strip("<|>"))
        languages = getattr(generation, "lang_to_id", None)
        if not hasattr(generation, "no_timestamps_token_id"):
            raise tk.ToolkitError("--model has an outdated generation_config.json. Copy that of its OpenAI model.")
        if not languages:
            if code not in (None, "en"):
                raise tk.ToolkitError(f"This Whisper knows only English. For {given}, give a multilingual --model.")
            self.language = None
            task = []
        elif f"<|{code}|>" in languages:
            self.language = code
            task = [languages[f"<|{code}|>"], generation.task_to_id["transcribe"]]
        else:
            problem = f"The model lacks the language {given!r}" if given else "The model is multilingual"
            codes = ", ".join(sorted(name.strip("<|>") for name in languages))
            raise tk.ToolkitError(f"{problem}. Give --language one of {codes}.")
        self.prompt = [generation.decoder_start_token_id, *task, generation.no_timestamps_token_id]

    def frames(self, row: Any, samples: int) -> int:
        if samples > self.window:
            raise row.error(
                f"the clip lasts {samples / self.rate:g} seconds, and the model hears only "
                f"{self.window / self.rate:g}. Split the clip and its transcript."
            )
        return self.positions  # A shorter clip is padded to the whole window.

    def labels(self, row: Any, frames: int, tell: Tell) -> list[int]:
        text = " " + row.text("transcript").strip()  # Whisper was pretrained to begin with a space.
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [*self.prompt, *ids, self.tokenizer.eos_token_id]

    def show(self, example: Example) -> str:
        parts = [self.prompt, example["labels"][len(self.prompt) :]]
        prompt, transcript = self.tokenizer.batch_decode(parts, clean_up_tokenization_spaces=False)
        return f"{self._name(example)}\n{prompt}⟦{transcript}⟧"

    def configure(self, model: Any) -> None:
        """Freeze the encoder's positions, and have the export transcribe as evaluation does."""
        model.get_encoder().embed_positions.requires_grad_(False)  # `from_pretrained` unfreezes these fixed sinusoids.
        generation = model.generation_config
        generation.language = self.language
        generation.task = self.language and "transcribe"
        generation.forced_decoder_ids = None
        generation.return_timestamps = False
        generation.max_length = model.config.max_target_positions
        generation.max_new_tokens = None
        generation.num_beams = self.settings.num_beams
        if not self.settings.eval_only:  # These lists forbid tokens that the transcripts may teach, such as quotes.
            generation.suppress_tokens = None
            generation.begin_suppress_tokens = None


class Whisper(Transcription):
    def __init__(self, base: tk.Pretrained, prompt: list[int]) -> None:
        super().__init__(base)
        self.start = len(prompt)

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        labels = [example["labels"] for example in examples]
        return {
            **self.inputs(examples, return_attention_mask=True),  # The mask keeps SpecAugment out of the padding.
            "decoder_input_ids": pad([ids[:-1] for ids in labels], self.tokenizer.eos_token_id),
            "targets": pad([[IGNORED] * (self.start - 1) + ids[self.start :] for ids in labels], IGNORED),
            "texts": [example["text"] for example in examples],
        }

    def __call__(self, model: Any, batch: Any, **options: Any) -> tk.Loss:
        output = model(
            input_features=batch["input_features"].clone(),  # SpecAugment writes into its input.
            attention_mask=batch["attention_mask"],
            decoder_input_ids=batch["decoder_input_ids"],
            use_cache=False,
        )
        loss = whisper_loss(output.logits, batch["targets"])
        if model.training:
            return loss
        with tk.gathered(model):
            found = self._generate(model, batch, encoder_outputs=BaseModelOutput(output.encoder_last_hidden_state))
        return loss._replace(predictions={"found": found, "true": batch["texts"]})

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        inputs = self.inputs(examples, return_attention_mask=True)
        texts = self._generate(model, {name: tensor.to(model.device) for name, tensor in inputs.items()})
        return [{"prediction": text} for text in texts]

    def _generate(self, model: Any, batch: Any, **options: Any) -> list[str]:
        inputs = {name: batch[name] for name in ("input_features", "attention_mask")}
        rows = model.generate(**inputs, **options, force_unique_generate_call=True)
        texts = self.tokenizer.batch_decode(rows.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]


# CTC


class CTCEncoder(ClipEncoder):
    """The `labels` are characters of the model's `alphabet`. A model with no head gets one for its tokenizer."""

    def __init__(self, base: tk.Pretrained) -> None:
        super().__init__(base)
        config = base.config
        if self.settings.language or self.settings.num_beams > 1:
            raise tk.ToolkitError("A CTC model has no language token and no search. Drop --language and --num-beams.")
        vocabulary = self.tokenizer.get_vocab()
        if config.architectures and not config.architectures[0].endswith("ForCTC"):
            config.vocab_size = max(vocabulary.values()) + 1
            config.pad_token_id = self.tokenizer.pad_token_id  # This token is CTC's blank.
        elif self.settings.tokenizer:
            raise tk.ToolkitError("--model has a head for its own alphabet. For --tokenizer, give one with no head.")
        tokens = {token: id for token, id in vocabulary.items() if id < config.vocab_size and id != config.pad_token_id}
        self.alphabet = {token: id for token, id in tokens.items() if len(token) == 1 and token != " "}
        if self.tokenizer.word_delimiter_token in tokens:
            self.alphabet.pop(self.tokenizer.word_delimiter_token, None)
            self.alphabet[" "] = tokens[self.tokenizer.word_delimiter_token]
        self.convolutions = list(zip(config.conv_kernel, config.conv_stride, strict=True))
        if getattr(config, "add_adapter", False):
            self.convolutions += [(1, config.adapter_stride)] * config.num_adapter_layers

    def frames(self, row: Any, samples: int) -> int:
        frames = samples
        for kernel, stride in self.convolutions:
            frames = (frames - kernel) // stride + 1
        if frames < 1:
            raise row.error(f"the clip lasts {samples / self.rate:.3f} seconds, which is less than one frame.")
        return frames

    def labels(self, row: Any, frames: int, tell: Tell) -> list[int]:
        text = unicodedata.normalize("NFC", row.text("transcript")).replace("\u2019", "'")
        letters = "".join(self.alphabet)
        cased = text.upper() if letters.isupper() else lower(text, DOTLESS_I in letters) if letters.islower() else text
        text = without_punctuation(cased, kept=self.alphabet)
        if text.split() != cased.split():
            tell("transcripts that lost punctuation, which the model's alphabet lacks")
        if lacking := sorted(set(text) - self.alphabet.keys()):
            raise row.error(
                f"the model's alphabet lacks {', '.join(map(repr, lacking))}. Write the transcript as it is spoken, or "
                "give a --model with no head and a --tokenizer that has these characters."
            )
        needed = len(text) + sum(one == other for one, other in pairwise(text))  # A blank must separate a repeat.
        if needed > frames:
            raise row.error(f"the transcript needs {needed:,} frames, and the clip has only {frames:,}.")
        return [self.alphabet[character] for character in text]

    def show(self, example: Example) -> str:
        return f"{self._name(example)}\n⟦{self.tokenizer.decode(example['labels'], group_tokens=False)}⟧"

    def configure(self, model: Any) -> None:
        """Freeze the convolutions, as wav2vec2's authors do, and the statistics of any batch norm."""
        model.freeze_feature_encoder()
        for part in model.train().modules():
            if getattr(part, "track_running_stats", False):
                part.eval()


class CTC(Transcription):
    def __init__(self, base: tk.Pretrained) -> None:
        super().__init__(base)
        self.blank = base.config.pad_token_id
        # Group norm, as in wav2vec2-base, averages over time, and no mask keeps the padding out of it.
        self.pads = getattr(base.config, "feat_extract_norm", None) == "layer"
        if not self.pads:  # Only clips of exactly one length may then share a micro-batch.
            self.group_key = lambda example: example["samples"]

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        labels = [example["labels"] for example in examples]
        return {
            "inputs": self.inputs(examples, padding=self.pads, return_attention_mask=self.pads),
            "frames": [example["frames"] for example in examples],
            "targets": pad(labels, self.blank),
            "lengths": [len(ids) for ids in labels],
            "texts": [example["text"] for example in examples],
        }

    def __call__(self, model: Any, batch: Any, **options: Any) -> tk.Loss:
        config = model.config
        # transformers would raise an error on a batch that is shorter than one of SpecAugment's masks.
        masks = getattr(config, "apply_spec_augment", True) and max(batch["frames"]) >= config.mask_time_length
        with patch.object(config, "apply_spec_augment", masks, create=True):
            logits = model(**batch["inputs"]).logits
        loss = ctc_loss(logits, batch["targets"], batch["frames"], batch["lengths"], self.blank)
        if model.training:
            return loss
        return loss._replace(predictions={"found": self._decode(logits, batch["frames"]), "true": batch["texts"]})

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        texts = []
        for example in examples:
            logits = model(self.inputs([example])["input_values"].to(model.device)).logits
            texts += self._decode(logits, [example["frames"]])
        return [{"prediction": text} for text in texts]

    def _decode(self, logits: Tensor, frames: list[int]) -> list[str]:
        """Take the likeliest token of each frame. The tokenizer merges the repeats and drops the blanks."""
        rows = logits.argmax(-1).tolist()
        return [self.tokenizer.decode(ids[:count]) for ids, count in zip(rows, frames, strict=True)]


if __name__ == "__main__":
    tk.run_command(main, Settings)
