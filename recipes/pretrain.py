"""Pretrain a language model on text.

    accelerate launch recipes/pretrain.py                      # a tiny model, on Python's standard library
    accelerate launch recipes/pretrain.py --data corpus/ --model 125m --output-dir runs/a

Running the same command again resumes.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import toolkit as tk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Settings(tk.RecipeSettings):
    model: str = tk.setting("tiny", f"Size of a new model ({', '.join(tk.PRESETS)}), or a Hub id or folder.")
    pretrained: bool | None = tk.setting(
        None, "Whether to start from the weights of --model. You must choose if it has any.", kind="identity"
    )
    init: Literal["zero", "stock"] | None = tk.setting(
        None,
        "Initial weights. zero starts most output layers at 0, and lets a preset copy from its context. stock is "
        "what transformers does. Default: zero for a preset with Muon.",
        kind="identity",
    )
    objective: Literal["causal", "mlm"] = tk.setting(
        "causal", "causal predicts the next token, and mlm predicts masked tokens.", kind="identity"
    )
    mask_probability: float = tk.setting(0.15, "Fraction of the tokens that mlm predicts.", kind="identity")
    packing: Literal["apart", "joined", "none"] | None = tk.setting(
        None,
        "How documents fill an example. With apart they cannot attend to each other, with joined they can, and "
        "with none each has its own. Default: apart, if the model supports it.",
        kind="identity",
    )
    vocab_size: int | None = tk.setting(
        None, "Size of the tokenizer that is trained if the model has none. Default: the preset's.", kind="identity"
    )
    streaming: bool = tk.setting(
        False, "Read and tokenise the data during training, without a cache. This needs --steps.", kind="identity"
    )
    shuffle_buffer: int = tk.setting(
        16_000_000, "Number of characters that --streaming shuffles at a time.", kind="identity", at_least=1
    )
    prompt: str = tk.setting("", "Start of the sample text that is generated after training.")

    output_dir: str = "runs/pretrain"
    batch_size: int = tk.setting(None, "Examples per step, over all processes. Default: the preset's, or 32.")
    learning_rate: float = tk.setting(None, "Peak learning rate. Default: chosen for the model and the batch size.")
    optimizer: Literal["adamw", "adamw8bit", "muon"] = "muon"
    schedule: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    warmup: float = tk.setting(None, "Warm-up steps, or a fraction of the run. Default: depends on --init.")
    decay_share: float = tk.setting(None, "Fraction of the run over which wsd decays. Default: depends on --init.")
    embedding_lr_ratio: float = tk.setting(
        None, "Multiplier for the embeddings' learning rate. Default: depends on --init."
    )
    betas: tuple[float, float] = tk.setting(None, "AdamW's two decay rates. Default: depends on --init.")
    muon_momentum: float = tk.setting(None, "Momentum of the Muon optimizer. Default: depends on --init.")
    weight_decay: float = 0.1
    eval_every: int = 100
    eval_limit: int | None = 128
    save_every: int = 100

    def __post_init__(self) -> None:
        vars(self).update(tk.pretraining_defaults(self))
        super().__post_init__()
        if self.streaming and not (self.steps or self.eval_only or self.prepare_only):
            raise tk.ToolkitError("A stream's length is not known, and the schedule needs one. Give --steps.")
        if self.masked and self.packing not in (None, "none"):
            raise tk.ToolkitError("--objective mlm gives each document its own rows. Leave out --packing.")

    @property
    def masked(self) -> bool:
        return self.objective == "mlm"

    @property
    def keeps_weights(self) -> bool:
        return bool(self.pretrained or self.eval_only)


def loss(cross_entropy: "Tensor", is_target: "Tensor") -> "tk.Loss":
    """Return each example's summed loss and its number of targets. A target is a next or a masked token.

    Both arguments are [batch, length]. The run divides once, by the number of targets in the whole batch.
    """
    return tk.Loss(sums=(cross_entropy * is_target).sum(1), counts=is_target.sum(1))


def main(settings: Settings) -> dict[str, Any]:
    """Return the final scores, which are empty if the run is not finished."""
    with tk.Job(settings) as job:
        settings, accelerator = job.settings, job.accelerator
        masked = settings.masked
        corpus, scored = tk.load_corpora(settings, streaming=settings.streaming)
        tokenizer = load_or_train_tokenizer(settings, corpus)
        objective = tk.MaskedLM(tokenizer, settings.mask_probability, loss=loss) if masked else tk.CausalLM(loss=loss)
        sources: dict[str, Any] = {} if settings.eval_only else corpus.sources
        if not settings.streaming:
            sources = {name: tk.tokenize(part, tokenizer, masked=masked) for name, part in sources.items()}
        valid_tokens = {name: tk.tokenize(part, tokenizer, masked=masked) for name, part in scored.items()}
        job.data_is_ready()  # --prepare-only ends here.

        load = partial(tk.load_model, settings, tokenizer, masked=masked, pretrained=settings.keeps_weights)
        model = tk.build_once(accelerator, settings, load)
        length = settings.max_length or tk.default_max_length(model, tokenizer)
        packing = settings.packing or default_packing(settings, model, accelerator)
        settings = job.settings = replace(settings, max_length=length, packing=packing)
        train = training_rows(settings, sources, tokenizer) if sources else None
        valid = {name: rows(settings, tokens) for name, tokens in valid_tokens.items()}

        # --eval-only ends here.
        run = job.start(model, train, objective, valid=valid, tokenizer=tokenizer)
        for batch in run:
            run.step(batch)
            if run.every(settings.eval_every):
                run.evaluate()
            if run.every(settings.save_every):
                run.save()

        if run.finished:
            run.export()
            with tk.gathered(model), accelerator.autocast():
                if accelerator.is_main_process and not masked:
                    run.log_samples([sample(model, tokenizer, settings.prompt, length, settings.seed)])
    return job.results


def load_or_train_tokenizer(settings: Settings, corpus: Any) -> Any:
    """Return the tokenizer of --tokenizer or --model. If there is none, train a BPE on the corpus."""
    tokenizer = tk.load_tokenizer(settings)
    if tokenizer is not None:
        if settings.vocab_size not in (None, len(tokenizer)) and not settings.from_checkpoint:
            raise tk.ToolkitError(f"The tokenizer has {len(tokenizer):,} tokens already. Leave out --vocab-size.")
        return tokenizer
    if settings.keeps_weights:
        raise tk.ToolkitError(f"--model {settings.model} has no trained tokenizer. Name a saved model, or --tokenizer.")
    size = settings.vocab_size or (tk.find_preset(settings.model) or tk.PRESETS["15m"]).vocab_size
    return tk.tokenizer_for_model(tk.train_bpe(corpus, size, masked=settings.masked), settings)


def default_packing(settings: Settings, model: Any, accelerator: Any) -> Literal["apart", "none"]:
    """Pack several documents into a row only if the model can keep them apart."""
    if settings.masked:
        return "none"
    with accelerator.autocast():
        if tk.CausalLM.keeps_documents_apart(model):
            return "apart"
    accelerator.print(f"Note: {type(model).__name__} cannot keep packed documents apart, so each has its own rows.")
    return "none"


def rows(settings: Any, tokens: Any) -> Any:
    """Cut tokenised documents into rows of at most --max-length tokens."""
    if settings.masked:
        return tk.MaskedRows(tokens, settings.max_length)
    return tk.CausalRows(tokens, settings.max_length, settings.packing)


def training_rows(settings: Settings, sources: dict[str, Any], tokenizer: Any) -> Any:
    """Mix the sources' rows by --weights. With --streaming, the sources are tokenised as they are read."""
    cut = partial(rows, settings)
    stream = partial(tk.Stream, tokenizer=tokenizer, pack=cut, masked=settings.masked, buffer=settings.shuffle_buffer)
    parts = {name: stream(source) if settings.streaming else cut(source) for name, source in sources.items()}
    return tk.mix(parts, settings.weights)


def sample(model: Any, tokenizer: Any, prompt: str, max_length: int, seed: int) -> str:
    """Return the prompt with a sampled continuation."""
    import torch  # Importing torch at the top would slow down --help.

    torch.manual_seed(seed)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = torch.tensor([[start, *tokenizer.encode(prompt, add_special_tokens=False)]], device=model.device)
    ids = ids[:, -max_length // 2 :]
    new = min(160, max_length - ids.shape[1])
    options = {"do_sample": True, "temperature": 0.8, "top_k": 40, "max_new_tokens": new, "min_new_tokens": new // 2}
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=start, **options)
    return tokenizer.decode(output[0], skip_special_tokens=True)


if __name__ == "__main__":
    tk.run_command(main, Settings)
