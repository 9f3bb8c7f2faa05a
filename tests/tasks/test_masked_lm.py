import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import toolkit as tk
from tests.support import models, plain
from tests.support.text import BOS, EOS, MASK, PAD, byte_tokenizer


@pytest.fixture(scope="module")
def objective():
    return tk.MaskedLM(byte_tokenizer(), 0.3)


def assert_share(hits, chance):
    assert abs(hits.float().mean() - chance) < 4 * math.sqrt(chance * (1 - chance) / len(hits))


def test_targets_are_masked_replaced_and_kept_eighty_ten_ten(objective):
    ids = torch.arange(200_000) % 256
    row = objective.augment({"input_ids": ids}, seed=0)
    chosen = row["labels"] != -100
    assert_share(chosen, 0.3)
    assert torch.equal(row["labels"][chosen], ids[chosen])
    assert torch.equal(row["input_ids"][~chosen], ids[~chosen])
    shown = row["input_ids"][chosen]
    masked, kept = shown == MASK, shown == ids[chosen]
    assert_share(masked, 0.8)
    assert_share(kept, 0.1 + 0.1 / 256)  # a random token may be the right one
    assert set(shown[~masked & ~kept].tolist()) == set(range(256))


def test_special_tokens_are_never_targets_and_never_replaced():
    ids = [BOS, 5, EOS, PAD, MASK, 6] * 50
    row = tk.MaskedLM(byte_tokenizer(), 1.0).augment({"input_ids": ids}, seed=0)
    assert row["labels"].tolist() == [-100, 5, -100, -100, -100, 6] * 50
    assert all(shown == token for shown, token in zip(row["input_ids"].tolist(), ids, strict=True) if token >= BOS)


def test_masking_depends_on_its_seed_alone_and_not_on_padding(objective):
    ids = list(range(60))
    first = objective.augment({"input_ids": ids}, 1)
    torch.rand(3)
    padded = {"input_ids": [*ids, 0, 0], "attention_mask": [1] * 60 + [0, 0]}
    plain.assert_identical(objective.augment(padded, 1), first)
    assert objective.length(padded) == 60
    assert not torch.equal(objective.augment({"input_ids": ids}, 2)["labels"], first["labels"])


def test_collating_never_masks_twice():
    objective = tk.MaskedLM(byte_tokenizer(), 1.0)
    rows = [objective.augment({"input_ids": [5]}, seed) for seed in range(100)]
    assert objective.collate(rows)["input_ids"].tolist() == [row["input_ids"].tolist() for row in rows]


def test_labels_that_only_copy_the_ids_do_not_switch_masking_off(objective):
    ids = list(range(200))
    torch.manual_seed(0)
    batch = objective.collate([{"input_ids": ids, "labels": ids}])
    assert_share(batch["input_ids"][0] == MASK, 0.3 * 0.8)


def test_an_example_that_is_masked_already_keeps_its_targets_and_loses_its_padding(objective):
    example = {"input_ids": [5, MASK, PAD], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]}
    for row in (example, objective.augment(example, 0)):
        batch = {name: values.tolist() for name, values in objective.collate([row]).items()}
        assert batch == {"input_ids": [[5, MASK]], "labels": [[-100, 6]], "attention_mask": [[1, 1]]}


def test_a_padded_batch_scores_as_its_rows_do_alone(objective):
    model = models.bert(vocab_size=260, pad_token_id=PAD)
    model.cls.predictions.bias.data[7] = 4.0  # so that some predictions are right
    rows = [objective.augment({"input_ids": [BOS, *[7, 8, 9] * n, EOS]}, n) for n in (12, 2, 5)]
    loss = objective(model, objective.collate(rows))
    assert loss.terms["accuracy"].sum() > 0
    for number, row in enumerate(rows):
        chosen = row["labels"] != -100
        logits, targets = model(row["input_ids"][None]).logits[0, chosen], row["labels"][chosen]
        torch.testing.assert_close(loss.sums[number], F.cross_entropy(logits, targets, reduction="sum"))
        assert loss.counts[number] == len(targets)
        assert loss.terms["accuracy"][number] == (logits.argmax(-1) == targets).sum()


@pytest.mark.parametrize("workers", [0, 2])
def test_masking_changes_no_example_and_shares_no_memory(objective, workers):
    """D7."""
    examples = [{"input_ids": torch.arange(40)}, {"input_ids": torch.tensor([MASK]), "labels": torch.tensor([5])}]
    before = copy.deepcopy(examples)
    loader = DataLoader(examples, 1, collate_fn=objective.collate, num_workers=workers)
    torch.manual_seed(0)
    batches = list(loader)
    untouched = copy.deepcopy(batches)
    for batch, original in zip(batches, untouched, strict=True):
        batch["labels"].fill_(-1)
        plain.assert_identical(batch["input_ids"], original["input_ids"])
        batch["input_ids"].fill_(-1)
    plain.assert_identical(examples, before)
    torch.manual_seed(0)
    plain.assert_identical(list(loader), untouched)


def test_a_decoders_tokenizer_and_an_impossible_share_are_refused():
    with pytest.raises(tk.ToolkitError, match="no mask token"):
        tk.MaskedLM(byte_tokenizer(mask_token=None))
    for share in (0, 15):
        with pytest.raises(tk.ToolkitError, match="--mask-probability"):
            tk.MaskedLM(byte_tokenizer(), share)


def test_token_types_reach_the_model_and_other_inputs_are_refused():
    model = models.build(transformers.BertForMaskedLM, transformers.BertConfig(**models.SHAPE)).eval()
    objective = tk.MaskedLM(models.WordPieces())
    row = {"input_ids": [5, 6, 7, 8], "token_type_ids": [0, 0, 1, 1], "labels": [-100, -100, 9, -100]}
    expected = model(**{name: torch.tensor([value]) for name, value in row.items()}).loss
    batch = objective.collate([row | {"text": "a"}, {"input_ids": [5] * 6}])
    torch.testing.assert_close(objective(model, batch).sums[0], expected)
    with pytest.raises(tk.ToolkitError, match="pixel_values"):
        objective.collate([row | {"pixel_values": torch.ones(3, 2, 2)}])
