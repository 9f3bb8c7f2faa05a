"""Tiny speech models in folders, and made-up clips with transcripts."""

import json
import string

import numpy as np
import soundfile
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from recipes import speech
from tests.support.models import SHAPE, build

WORDS = ["one", "two", "three", "it's", "off"]
SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>"]
SPECIAL += ["<|startofprev|>", "<|notimestamps|>"]
EOS, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_TIMESTAMPS = range(256, 264)


def save_whisper(folder, multilingual=True):
    """Its window is one second, its tokens are bytes, and it trains with SpecAugment and LayerDrop."""
    vocabulary = {token: id for id, token in enumerate([*sorted(ByteLevel.alphabet()), *SPECIAL])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[1:]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    ids = {"bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": EOS, "decoder_start_token_id": START}
    side = {"layers": 2, "attention_heads": 2, "ffn_dim": 32, "layerdrop": 0.4}
    shape = {f"{part}_{name}": value for part in ("encoder", "decoder") for name, value in side.items()}
    shape |= {"vocab_size": 264, "d_model": 16, "num_mel_bins": 8, "init_std": 0.2}
    shape |= {"max_source_positions": 50, "max_target_positions": 24, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**shape, **ids, apply_spec_augment=True)
    model = build(transformers.WhisperForConditionalGeneration, config)
    model.proj_out.weight.data[94:256] /= 10  # so that it writes ASCII, since other bytes seldom make text
    for layer in model.model.decoder.layers:  # so that what it writes depends on the clip
        layer.encoder_attn.out_proj.weight.data *= 5
    ids |= {"no_timestamps_token_id": NO_TIMESTAMPS, "is_multilingual": multilingual, "max_length": 24}
    if multilingual:
        ids["lang_to_id"] = {"<|en|>": ENGLISH, "<|de|>": GERMAN}
        ids["task_to_id"] = {"translate": TRANSLATE, "transcribe": TRANSCRIBE}
    model.generation_config = transformers.GenerationConfig(**ids)
    model.save_pretrained(folder)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def save_alphabet(folder, letters=string.ascii_uppercase + "'"):
    folder.mkdir(exist_ok=True)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *letters]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_ctc(folder, cls=transformers.Wav2Vec2ForCTC, norm="group", **options):
    """It has a frame for every 320 samples, and trains with SpecAugment and LayerDrop."""
    shape = {"conv_dim": (8, 8), "conv_kernel": (40, 19), "conv_stride": (20, 16), "feat_extract_norm": norm}
    shape |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "vocab_size": 32, "layerdrop": 0.4}
    shape["ctc_loss_reduction"] = "sum"
    build(cls, cls.config_class(**SHAPE | shape | options)).save_pretrained(folder)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer")
    if cls.__name__.endswith("ForCTC"):
        transformers.Wav2Vec2Processor(extractor, save_alphabet(folder)).save_pretrained(folder)
    else:
        extractor.save_pretrained(folder)
    return folder


def save_layer_norm_ctc(folder):
    return save_ctc(folder, norm="layer", do_stable_layer_norm=True)


MODELS = {"whisper": save_whisper, "group norm": save_ctc, "layer norm": save_layer_norm_ctc}


def write_clips(folder, count, seed=0):
    """Noise of uneven lengths. Every third clip has the same length, and the second is shorter than a mask."""
    folder.mkdir()
    draw = np.random.default_rng(seed)
    lines = ["file_name,transcription"]
    for number in range(count):
        samples = 8000 if number % 3 == 0 else 2400 if number == 1 else draw.integers(7000, 16000)
        soundfile.write(folder / f"{number}.wav", draw.uniform(-0.5, 0.5, samples), 16000)
        lines.append(f"{number}.wav,{' '.join(draw.choice(WORDS, 1 if number == 1 else draw.integers(1, 4)))}")
    (folder / "metadata.csv").write_text("\n".join(lines) + "\n")
    return folder


def workplace(kind, folder):
    """Settings, as a dict, for a short run on files in `folder`."""
    values = {"model": MODELS[kind](folder / "base"), "output_dir": folder / "run", "precision": "fp32"}
    values |= {"data": write_clips(folder / "train", 7), "eval_data": write_clips(folder / "valid", 5, seed=1)}
    values |= {"steps": 4, "batch_size": 5, "micro_batch_size": 2, "learning_rate": 3e-3, "log_every": 1}
    return values | ({"language": "German"} if kind == "whisper" else {})


def run(values, **changes):
    return speech.main(speech.Settings(**values | changes))


def run_each(scenarios):
    return [run(values) for values in scenarios]
