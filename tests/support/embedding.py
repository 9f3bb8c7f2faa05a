"""This is kept apart from its test, so that launched processes do not import sentence-transformers."""

import toolkit as tk


def first_step(folder, rows, size):
    values = {"model": folder / "embedder", "data": rows, "eval_data": rows, "output_dir": folder / "run"}
    settings = tk.EmbedSettings(**values, batch_size=len(rows), micro_batch_size=size, precision="fp32")
    settings.allow_overlap = True
    accelerator = tk.create_accelerator("fp32")
    with tk.main_first(accelerator):
        embedder = tk.Embedder.load(settings)
        base = tk.Pretrained(settings, "encoder")
        train, _ = tk.load_examples(tk.EmbeddingEncoder(base.tokenizer, base.settings, embedder))
    model = base.load(accelerator)
    run = tk.Run(model, train, tk.InBatchNegatives(base.tokenizer, embedder), base.settings, accelerator=accelerator)
    return run.backward(next(iter(run))).loss, {name: weight.grad for name, weight in model.named_parameters()}
