"""fp16's gradient scaling, which Accelerate offers only on a GPU, built by hand for a CPU."""

import torch

import toolkit as tk


def accelerator_with_scaler(scale=1024.0, **options):
    accelerator = tk.create_accelerator("fp32")
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, **options)
    return accelerator


def accelerator_in_fp16(**options):
    """What a GPU run gets: fp16 autocast and a scaler."""
    accelerator = accelerator_with_scaler(**options)
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    return accelerator
