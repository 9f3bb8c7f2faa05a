"""Reward models, which give a conversation one score: training one on pairs, and using one as a reward.

A conversation is always tokenised whole, as `apply_chat_template` does it, and scored by the model's own `forward`.
Plain transformers therefore gives the same score, whichever token the model reads it from.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.console import note_once
from toolkit.base.errors import ToolkitError
from toolkit.base.tensors import batch_to_device
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import Encoded, Tell, decode
from toolkit.data.padding import padded_inputs
from toolkit.data.tokens import pretruncate
from toolkit.loss import Loss
from toolkit.models import heads
from toolkit.models.fast_paths import without_cache
from toolkit.models.loading import SavedModel, require_tokenizer, usable_positions
from toolkit.precision import full_precision
from toolkit.settings.recipe import RecipeSettings
from toolkit.settings.tasks import RewardSettings
from toolkit.tasks.built_in import BuiltInObjective, Formula
from toolkit.tasks.chat import Tokens, prompt_of, prompt_part, tools_of
from toolkit.tasks.chat_template import Message, render, turns
from toolkit.tasks.preference import CHOSEN_NAMES, SIDES, PreferenceEncoder, Ranking
from toolkit.tasks.replies import COMPLETION_NAMES
from toolkit.tasks.scorer import Scorer


class RewardEncoder(PreferenceEncoder):
    """Makes examples whose `chosen` and `rejected` each have the `input_ids` of a whole conversation.

    A text with no prompt is the reply to an empty message. Nothing is cut, so a pair that is too long is dropped.
    """

    settings: RewardSettings
    _too_long = "is too short for them, or the chat template makes both sides the same"

    def __init__(self, tokenizer: Any, settings: RewardSettings) -> None:
        if tokenizer.eos_token is None:  # The default template then frames a text as a model like BERT expects.
            tokenizer.bos_token = tokenizer.cls_token
            tokenizer.eos_token = tokenizer.sep_token
        super().__init__(tokenizer, settings)

    def adopt(self, facts: dict[str, bool]) -> None:
        super().adopt(facts | {"chat": True})

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        for pair in super().encode(row, tell):  # Pairs with no prompt do not all have the same input.
            yield pair._replace(group=pair.group or pair.example["texts"]["chosen"])

    def tokenize_chat(
        self, row: Row, prompt: list[Message], reply: list[Message], tell: Tell, expand: Callable[[str], str] = str
    ) -> list[Tokens]:
        super().tokenize_chat(row, prompt, reply, tell, expand)  # This refuses a template that leaves something out.
        with self._using_template(row) as template:
            return [self._whole(render(self.tokenizer, template.shown(prompt + reply), tools_of(row)))]

    def tokenize_text(self, row: Row, prompt: str, reply: list[Message]) -> Tokens:
        super().tokenize_text(row, prompt, reply)  # This refuses a reply that is more than a text.
        text = prompt + reply[0]["content"]
        with self._using_template(row) as template:
            if self.is_chat(row):  # The prompt is rendered already.
                return self._whole(template.bos + text.removeprefix(template.bos) + template.closing + template.trailer)
            return self._whole(render(self.tokenizer, turns(user="", assistant=text)))

    def _whole(self, text: str) -> Tokens:
        return {"input_ids": self.token_ids([pretruncate(text, self.tokenizer, self.max_length)])[0]}

    def truncated(self, tokens: Tokens) -> Tokens | None:
        return tokens if len(tokens["input_ids"]) <= self.max_length else None

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        given = self.settings.completion_column
        chosen = self.settings.chosen_column or " ".join(CHOSEN_NAMES)
        if not given and any(match(name, columns.first.values) for name in [chosen, *chosen.split()]):
            return self.detect(columns)
        parts = dict(super().detect_input(columns))
        reply = columns.find("--completion-column", given, *COMPLETION_NAMES, taken=parts.values())
        if reply is None and parts.get("prompt") == "text":
            return {"completion": "text"}
        return parts | {"completion": reply}

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        if "chosen" in row.columns:
            return next((pair.example for pair in self.encode(row, tell)), None)
        reply = self.reply(row, "completion")
        if not reply and "completion" in row.columns:
            tell("records left out because they have no reply")
            return None
        if reply and reply[0]["role"] == "assistant":
            prompt = self.prompt(row)
        else:  # One cell holds the whole conversation.
            messages = prompt_of(row, "completion" if reply else prompt_part(row))
            prompt, reply = messages[:-1], messages[-1:]
        if not reply or reply[-1]["role"] != "assistant":
            raise row.error("there is no reply to score. End the conversation with one, or give --completion-column.")
        if isinstance(prompt, str):
            whole = self.tokenize_text(row, prompt, reply)
        else:
            (whole,) = self.tokenize_chat(row, prompt, reply, tell)
        if self.truncated(whole) is None:
            tell(f"records left out because they are longer than --max-length {self.max_length}")
        return self.truncated(whole)

    def show(self, example: Mapping[str, Any]) -> str:
        return "\n".join(f"{side}:\n⟦{decode(self.tokenizer, example[side]['input_ids'])}⟧" for side in SIDES)


def bradley_terry_loss(rewards: Tensor) -> Loss:
    """Return minus the log-sigmoid of each pair's margin. This is the default formula of `BradleyTerry`."""
    return Loss(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]))


class BradleyTerry(Ranking, BuiltInObjective):
    """Trains a classifier with one output to score each pair's `chosen` row above its `rejected` row.

    `loss(rewards)` replaces the formula. It gets the scores as [pairs, 2], with the chosen reply first. `metrics` are
    as for `DPO`.
    """

    def __init__(self, tokenizer: Any, metrics: Sequence[str] = (), *, loss: Formula = bradley_terry_loss) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.scorer = Scorer(None, metrics)
        self._formula = loss
        self._padding_side = "right"

    def check(self, model: nn.Module, data: Any) -> None:
        self._padding_side = heads.padding_side(model)
        if self._padding_side == "right":
            self._paths_to_try(model).try_unpadding()
        heads.scaled_layer(model)  # The output layer then runs in fp32. In bf16, close scores would tie.
        self.scorer.rehearse([1, 1])

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        rows = [row["input_ids"] for example in examples for row in _rows(example)]
        return padded_inputs(rows, self.pad_id, self._padding_side)

    def loss_from_output(self, model: Any, batch: Any, output: Any) -> Loss:
        rewards = output.logits.float().view(-1, 2)
        return self._with_rewards(self._formula(rewards), rewards)

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        """Return a conversation's score, or a pair's two scores."""
        self._padding_side = heads.padding_side(model)
        heads.scaled_layer(model)
        output = self.model_output(model, batch_to_device(self.collate(examples), model.device))
        scores = output.logits[:, 0].cpu().split([len(_rows(example)) for example in examples])
        return [{"prediction": own.squeeze().tolist()} for own in scores]


def _rows(example: Any) -> list[Any]:
    return [example] if "input_ids" in example else [example[side] for side in SIDES]


class RewardModel:
    """A trained reward model, with its own tokenizer and template. It can score once `load` has read its weights.

    Each conversation is scored alone, in the precision that the model was saved in. In a batch, rounding would give
    two equal completions different scores, which GRPO would take for a preference.
    """

    model: Any

    def __init__(self, name: str) -> None:
        self.name = name
        with _as_reward():
            self._saved = SavedModel(RecipeSettings(model=name), "classification")
            outputs = self._saved.config().num_labels
            self.tokenizer = require_tokenizer("--reward", name)
        if outputs != 1 or not self.tokenizer.chat_template:
            raise ToolkitError(f"--reward {name} is no reward model, which has one output and a chat template.")

    def load(self) -> nn.Module:
        with _as_reward():
            model, untrained = self._saved.read(self._saved.config())
        if untrained:
            raise ToolkitError(f"--reward {self.name} has no trained head. Name an export of reward.py.")
        self.model = model.eval().requires_grad_(False)
        self._limit = usable_positions(model)
        return self.model

    def text(self, example: Mapping[str, Any], completion: str) -> str:
        """Render the conversation in which `completion` replies to an example of `PromptEncoder`."""
        prompt = example.get("messages", example["prompt"])
        messages = turns(user=prompt) if isinstance(prompt, str) else prompt
        return render(self.tokenizer, messages + turns(assistant=completion), example.get("tools"))

    def __call__(self, example: Mapping[str, Any], completion: str) -> float:
        ids = self.tokenizer(self.text(example, completion), add_special_tokens=False, verbose=False)["input_ids"]
        if self._limit and len(ids) > self._limit:  # The end is kept, since that is where a group's completions differ.
            note_once(f"--reward {self.name} takes {self._limit:,} tokens, so longer conversations lose their start.")
            ids = ids[:1] + ids[1 - self._limit :]
        with torch.no_grad(), full_precision(), without_cache(self.model):
            return self.model(input_ids=torch.tensor([ids], device=self.model.device)).logits.item()


@contextmanager
def _as_reward() -> Iterator[None]:
    """Make an error in loading name the flag that the user gave."""
    try:
        yield
    except ToolkitError as error:
        raise ToolkitError(str(error).replace("--model", "--reward")) from error
