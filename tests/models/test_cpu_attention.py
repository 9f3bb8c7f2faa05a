"""Attention on sequences that are laid end to end, against one masked softmax in fp64."""

import random

import pytest
import torch

from toolkit.models import cpu_attention
from toolkit.models.attention import Band, Sequences, _in_rows


def inputs(lengths, heads, key_heads, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(lengths))
    shapes = [(heads, 8), (key_heads, 8), (key_heads, 4)]
    parts = [torch.randn(sum(lengths), *shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    return parts, torch.tensor([0, *lengths]).cumsum(0).int()


def plain(parts, lengths, before, after):
    query, key, value = (part.double().repeat_interleave(parts[0].shape[1] // part.shape[1], 1) for part in parts)
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ahead = torch.arange(len(query)) - torch.arange(len(query))[:, None]
    seen = (sequence == sequence[:, None]) & ((before < 0) | (ahead >= -before)) & ((after < 0) | (ahead <= after))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), value)


def with_gradients(output, parts):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [item.double() for item in (output, *torch.autograd.grad(output, parts, upstream.to(output.dtype)))]


@pytest.mark.parametrize("band", [(-1, 0), (-1, -1), (0, 0), (70, 0), (5, 5)])
@pytest.mark.parametrize("kept", [0, 40, 256], ids=["no weights kept", "some kept", "most kept"])
def test_any_lengths_and_window_give_the_plain_output_and_gradients(band, kept, monkeypatch):
    monkeypatch.setattr(cpu_attention, "KEPT", kept)
    monkeypatch.setattr(cpu_attention, "MOST_SCORES", 2**17)  # Some stacks are then split.
    monkeypatch.setattr(cpu_attention, "MOST_WIDTHS", 2)  # Some blocks then get more keys than they can see.
    draw = random.Random(sum(band))
    for heads, key_heads in [(2, 2), (6, 2), (3, 1)]:
        lengths = [draw.choice([1, 16, 17, 64, 65, draw.randint(1, 200), draw.randint(100, 200)]) for _ in range(7)]
        parts, bounds = inputs(lengths, heads, key_heads)
        expected = with_gradients(plain(parts, lengths, *band), parts)
        found = cpu_attention.attend(parts, bounds, band, 0.3, dropout_p=0)
        torch.testing.assert_close(with_gradients(found, parts), expected, atol=1e-5, rtol=1e-5)

        # This is what a GPU without the flash kernel runs.
        sequences = Sequences.of(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], None, parts[0].device)
        found = _in_rows([part[None] for part in parts], sequences, Band(*band), scale=0.3)[0]
        torch.testing.assert_close(with_gradients(found, parts), expected, atol=1e-5, rtol=1e-5)


def test_bf16_is_within_its_rounding():
    lengths = [150, 90, 7]
    parts, bounds = inputs(lengths, 4, 2, torch.bfloat16)
    found = with_gradients(cpu_attention.attend(parts, bounds, (-1, 0), 0.3, dropout_p=0), parts)
    for one, expected in zip(found, with_gradients(plain(parts, lengths, -1, 0), parts), strict=True):
        assert (one - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()

    parts[1].data[:, :, 0] += 100  # Qwen2's keys have such a bias, which makes every score large.
    expected = plain(parts, lengths, -1, 0)
    found = cpu_attention.attend(parts, bounds, (-1, 0), 0.3, dropout_p=0)
    assert (found - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


def test_the_memory_that_is_kept_for_the_backward_pass_is_linear_in_the_length():
    def saved_bytes(length):
        sizes = []
        parts, bounds = inputs([length], 2, 1)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda _: None):
            cpu_attention.attend(parts, bounds, (-1, 0), 0.3, dropout_p=0)
        return sum(sizes)

    assert saved_bytes(2048) == pytest.approx(4 * saved_bytes(512), rel=0.01)


@pytest.mark.parametrize("window", [-1, 1000])
def test_a_long_row_needs_few_kernels(window):
    """With more shapes than the kernel cache holds, every product would compile its kernel anew."""
    blocks = cpu_attention._plan((0, 8192), 2, 1, (window, 0), torch.bfloat16).blocks
    assert len({block.band.shape for block in blocks}) <= 10 < len(blocks)


def test_dropout_follows_the_seed_keeps_the_mean_and_is_the_same_in_the_backward_pass():
    parts, bounds = inputs([70, 3], 2, 1, torch.float64)

    def attend(*parts, seed=0):
        torch.manual_seed(seed)
        return cpu_attention.attend(list(parts), bounds, (-1, -1), 0.3, dropout_p=0.25)

    assert torch.autograd.gradcheck(attend, parts, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, parts, fast_mode=True)
    assert not torch.equal(attend(*parts), attend(*parts, seed=1))
    kept = attend(torch.zeros_like(parts[0]), parts[1], torch.ones_like(parts[2]))[:70, :, 0] * 70 * 0.75
    torch.testing.assert_close(kept, kept.round())  # Each query keeps a whole number of its 70 equal weights.
    assert kept.mean().item() == pytest.approx(70 * 0.75, abs=1)
    assert kept.std().item() == pytest.approx((70 * 0.75 * 0.25) ** 0.5, abs=1)
