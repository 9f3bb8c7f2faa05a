"""Group relative policy optimisation (Shao et al., 2024): prompts, rewards, the loss and the rollouts.

Every token of the batch has the same weight, and the rollouts are the same on any number of processes.
"""

import difflib
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from inspect import Parameter
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.errors import ToolkitError
from toolkit.base.functions import is_number, load_function, time_limit, users_code
from toolkit.base.seeds import derive_seed, seeded
from toolkit.base.tensors import to_device
from toolkit.base.wrappers import evaluation_mode
from toolkit.data.columns import Columns, Row, match
from toolkit.data.examples import ORIGIN, Encoded, Tell, decode
from toolkit.data.order import cut, spread
from toolkit.data.padding import IGNORED
from toolkit.distributed.ranks import on_all
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import gathered
from toolkit.models.lm_loss import Scored
from toolkit.run.batches import explained
from toolkit.settings.tasks import EXACT_MATCH, GRPOSettings
from toolkit.tasks.causal_lm import forward_pass, frozen_paths, run_frozen, score_next_tokens
from toolkit.tasks.chat.conversations import is_conversation
from toolkit.tasks.chat.dialogue import DialogueEncoder, prompt_part
from toolkit.tasks.chat.generation import complete, count_truncated, decode_reply, stop_ids_of
from toolkit.tasks.replies import Replies
from toolkit.tasks.scorer import is_exact

ANSWER_NAMES = "answer", "ground_truth final_answer", "solution target", "completion output response label"
RENAMED = {"prompt": "prompt_column", "completion": "completion_column"}  # as a reward gets such columns
LARGEST = 1e30  # so that fp32 can hold a sum of rewards
ROUNDING = 1e-5  # nats. A smaller gap is rounding, which Adam would magnify into a whole step
LEAST_SPREAD = 1e-4  # added to a group's standard deviation
TIE = 1e-12  # a smaller deviation comes from adding floats, as in 0.1 + 0.2 against 0.3
TOKENS_PER_DRAW = 32  # the noise for this many tokens goes to the device at once


class PromptEncoder(DialogueEncoder):
    """Examples have the prompt's `input_ids`, the `prompt` as a text or as messages, the record's other `columns`,
    and any true `answer`. A prompt that leaves no room in `max_length` for `max_new_tokens` is dropped."""

    plain = "lines"
    settings: GRPOSettings

    def __init__(self, tokenizer: Any, settings: GRPOSettings) -> None:
        super().__init__(tokenizer, settings)
        self._rewards = Rewards([] if settings.predict else settings.rewards, settings)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        parts = dict(self.detect_input(columns))
        if EXACT_MATCH in settings.rewards:
            answer = columns.find("--answer-column", settings.answer_column, *ANSWER_NAMES, taken=parts.values())
            if answer is None:
                raise columns.unclear("without a --reward function, there must be answers to match", "--answer-column")
            parts["answer"] = answer
        others = columns.others(parts.values())
        # A worked solution is a text that the model is not meant to see, so leaving it unused is no mistake.
        texts = [name for name in others if " " in str(columns.first.values[name])]
        solutions = ",".join(name for name in texts if match(name, " ".join(ANSWER_NAMES).split()))
        arguments = ",".join(filter(self._rewards.reads, others))
        return parts | {"the rewards' arguments": arguments or None, "unseen solutions": solutions or None}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        settings = self.settings
        example = self.encode_input(row, tell)
        if example is None:
            return
        if len(example["input_ids"]) + settings.max_new_tokens > self.max_length:
            tell(f"prompts dropped since --max-new-tokens {settings.max_new_tokens} more would pass --max-length")
            return
        part = prompt_part(row)
        prompt = self.prompt_messages(row) if is_conversation(row.get(part)) else row.text(part)
        others = {name: value for name, value in row.record.values.items() if name != row.columns[part]}
        example |= {"prompt": prompt, "columns": others, ORIGIN: Path(row.record.where).name}
        if "answer" in row.columns:
            if not row.text("answer").strip():
                raise row.error(f"{row.columns['answer']!r} is empty. Fill it in, or remove the row.")
            example["answer"] = row.text("answer")
        self._rewards.check(example)
        yield Encoded(example, example["input_ids"])

    def show(self, example: Mapping[str, Any]) -> str:
        answer = f", to match {example['answer']!r}" if "answer" in example else ""
        return f"{decode(self.tokenizer, example['input_ids'])}⟦sampled{answer}⟧"


class Rewards:
    """Each of `given` is `exact_match`, `file.py:function`, or a function.

    A function's arguments are passed by name: `completion`, `prompt` and the record's other columns.
    """

    def __init__(self, given: Sequence[str | Callable[..., float]], settings: GRPOSettings) -> None:
        self.answer_pattern = settings.answer_pattern or None
        self.timeout = settings.reward_timeout
        self.functions: dict[str, Any] = {}
        for item in given:
            name = item.rpartition(":")[2] if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
            if name in self.functions:
                raise ToolkitError(f"Two rewards are called {name}, under which both would be logged. Rename one.")
            is_built_in = item == EXACT_MATCH
            self.functions[name] = None if is_built_in else item if callable(item) else load_function("--reward", item)
        self.parameters = {name: [*inspect.signature(f).parameters.values()] for name, f in self.functions.items() if f}

    def __call__(self, example: Mapping[str, Any], completion: str) -> dict[str, float]:
        """Return each reward by its name, for an example of `PromptEncoder`."""
        return {name: self._score(name, example, str(completion)) for name in self.functions}

    def reads(self, column: str) -> bool:
        return any(_takes(parameters, RENAMED.get(column, column)) for parameters in self.parameters.values())

    def check(self, example: Mapping[str, Any]) -> None:
        """Refuse a function that has a parameter for which the example has no value, or that takes no completion."""
        offered = [*_offered(example, "")]
        for name, parameters in self.parameters.items():
            spare = [key for key in offered if key not in (parameter.name for parameter in parameters)]
            problems = [
                f"takes {parameter.name!r}, which matches nothing"
                for parameter in parameters
                if parameter.name not in offered
                and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
                and (parameter.default is Parameter.empty or difflib.get_close_matches(parameter.name, spare, 1, 0.85))
            ]
            for problem in problems + ["has no parameter 'completion'"] * (not _takes(parameters, "completion")):
                raise ToolkitError(f"{_subject(name, example)} {problem}. Name its parameters from {offered}.")

    def _score(self, name: str, example: Mapping[str, Any], completion: str) -> float:
        function = self.functions[name]
        if function is None:
            return float(is_exact(completion, example["answer"], self.answer_pattern))
        parameters = self.parameters[name]
        given = {key: deepcopy(cell) for key, cell in _offered(example, completion).items() if _takes(parameters, key)}
        by_place = [given.pop(item.name, item.default) for item in parameters if item.kind is Parameter.POSITIONAL_ONLY]
        subject = _subject(name, example)
        case = f"The prompt was {example['prompt']!r:.200}, and the completion {completion!r:.200}."
        late = f"{subject} did not return within --reward-timeout {self.timeout:g} seconds. {case}"
        with time_limit(self.timeout, late), users_code(subject, case):
            value = function(*by_place, **given)
        if not is_number(value) or isinstance(value, complex) or not abs(float(value)) < LARGEST:
            raise ToolkitError(f"{subject} returned {value!r:.60}, which is not a finite number. {case}")
        return float(value)


def _offered(example: Mapping[str, Any], completion: str) -> dict[str, Any]:
    columns = {RENAMED.get(name, name): cell for name, cell in example.get("columns", {}).items()}
    return {"prompt": example["prompt"], "completion": completion} | columns


def _takes(parameters: list[Parameter], name: str) -> bool:
    return any(parameter.name == name or parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _subject(name: str, example: Mapping[str, Any]) -> str:
    return f"{example.get(ORIGIN, 'An example')}: the reward {name}"


class GRPO(Replies):
    """Trains on the examples of `Rollouts`. With r as a token's probability divided by that at sampling, its loss
    is `-min(r * advantage, clip(r) * advantage) + beta * r * KL`, where KL is Schulman's estimate.

    Evaluation takes the prompts of `PromptEncoder` and completes them greedily. Its loss is minus the reward.
    `reference` is for `beta`; without one, it is the model with its adapter off. `rewards` replace the settings'.
    """

    no_gradient_hint = (
        "No group's rewards differed, so no completion was better than another. Look at the completions and their "
        "rewards with --eval-only. Then fix --reward or --answer-pattern, or raise --max-new-tokens or --group-size."
    )

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        settings: GRPOSettings,
        reference: Any = None,
        rewards: Sequence[str | Callable[..., float]] = (),
    ) -> None:
        super().__init__(tokenizer, stop_ids, settings.max_new_tokens)
        self.scorer.answer_pattern = settings.answer_pattern or None
        self.settings = settings
        self.rows_per_example = settings.group_size
        self.rewards = Rewards([] if settings.predict else rewards or settings.rewards, settings)
        self.reference = reference
        self._reference_paths = FastPaths()
        self._failure = ""  # a reward's first error in evaluation, which `metrics` raises on every process

    def check(self, model: nn.Module, data: Any) -> None:
        has_reference = self.reference is not None or hasattr(model, "disable_adapter")
        if self.settings.beta and not has_reference and not self.settings.eval_only:
            raise ToolkitError("--beta needs a reference model, or an adapter to switch off.")
        self._failure = ""
        prompts = [data[place] for place in spread(len(data), 4)]
        for prompt in prompts:
            self.rewards.check(prompt)
        super().check(model, [self._row(self._stand_in(prompt, length)) for prompt in prompts for length in (4, 8)])
        if "answer" in data[0]:
            self.scorer.rehearse([data[place]["answer"] for place in spread(len(data), 64)])
        if self.reference is not None:
            self._reference_paths = frozen_paths(self.reference, self.fast_paths)

    def length(self, example: Any) -> int:
        if "advantage" in example:
            return len(self._row(example)["input_ids"])
        return len(example["input_ids"]) + self.max_new_tokens

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """Prompts get stand-in completions, by which a run's trials judge the memory that real ones will take."""
        are_prompts = "advantage" not in examples[0]
        rollouts = [self._stand_in(example, self.max_new_tokens) for example in examples] if are_prompts else examples
        batch = super().collate([self._row(rollout) for rollout in rollouts])
        batch["advantages"] = torch.tensor([rollout["advantage"] for rollout in rollouts])
        batch["betas"] = torch.tensor([rollout.get("beta", self.settings.beta) for rollout in rollouts])
        batch["tokens"] = torch.tensor([float(len(rollout["completion_ids"])) for rollout in rollouts])
        batch["rewards"] = torch.tensor([[*rollout["rewards"].values()] for rollout in rollouts])
        if "sampled" in rollouts[0]:
            rows = [torch.tensor([0.0] * (len(one["prompt_ids"]) - 1) + one["sampled"] + [0.0]) for one in rollouts]
            batch["sampled"] = pad_sequence(rows, batch_first=True)[:, : batch["input_ids"].shape[1]]
        return batch | ({"prompts": examples} if are_prompts else {})

    def _stand_in(self, prompt: Any, length: int) -> dict[str, Any]:
        ids = prompt["input_ids"]
        rewards = dict.fromkeys(self.rewards.functions, 0.0)
        completion = [*islice(cycle(ids), length)]
        return {"prompt_ids": ids, "completion_ids": completion, "advantage": 1.0, "rewards": rewards}

    def _row(self, rollout: Any) -> dict[str, list[int]]:
        """With no advantage and no KL term, a completion has no loss and no gradient. It is counted, but not run."""
        ids = rollout["prompt_ids"] + rollout["completion_ids"]
        if not rollout["advantage"] and not self.settings.beta:
            return {"input_ids": ids[:2], "labels": ids[:2]}
        return {"input_ids": ids, "labels": [IGNORED] * len(rollout["prompt_ids"]) + rollout["completion_ids"]}

    def loss_from_output(self, model: Any, batch: Mapping[str, Any], output: Any) -> Loss:
        return self._fast_loss(model, batch, FastPaths(), output)

    def _fast_loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, output: Any = None) -> Loss:
        if "prompts" in batch and not model.training:
            return self._evaluated(model, batch)
        reference = self._reference_losses(model, batch, fast_paths)
        call = forward_pass(model, batch, fast_paths) if output is None else lambda: output
        scored = fast_paths.score_targets(call, batch["shift_labels"], temperature=self.settings.temperature)
        return self._policy_loss(batch, scored, reference)

    def _policy_loss(self, batch: Mapping[str, Any], scored: Scored, reference_losses: Tensor | None) -> Loss:
        settings = self.settings
        is_target = batch["shift_labels"] != IGNORED
        log_p = -scored.losses
        ratio = (log_p - batch.get("sampled", log_p.detach())).exp()
        advantages = batch["advantages"][:, None]
        plain = ratio * advantages
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages
        losses = -torch.minimum(plain, clipped)
        terms: dict[str, Any] = self._reward_terms(batch["rewards"])
        terms["completion_length"] = batch["tokens"], torch.ones_like(batch["tokens"])
        terms["clipped"] = ((clipped < plain) & is_target).sum(1)
        if reference_losses is not None:
            gap = -reference_losses - log_p
            gap = gap.where(gap.abs() > ROUNDING, 0)
            divergence = ratio * (gap.exp() - gap - 1)
            losses = losses + batch["betas"][:, None] * divergence
            terms["kl"] = (divergence * is_target).sum(1)
        return Loss((losses * is_target).sum(1), batch["tokens"], terms)

    def _reference_losses(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths) -> Tensor | None:
        if not self.settings.beta:
            return None
        score = partial(score_next_tokens, batch=batch, temperature=self.settings.temperature)
        if self.reference is not None:
            work = partial(score, self.reference, fast_paths=self._reference_paths)
            return run_frozen(self.reference, self._reference_paths, fast_paths, work).losses
        with torch.no_grad(), _adapter_off(model):
            return score(model, fast_paths=fast_paths).losses

    def _evaluated(self, model: Any, batch: Mapping[str, Any]) -> Loss:
        with gathered(model):
            texts = self.generate(model, [prompt["input_ids"] for prompt in batch["prompts"]])
        rewards = torch.zeros_like(batch["rewards"])
        try:
            for row, (prompt, text) in enumerate([] if self._failure else zip(batch["prompts"], texts, strict=True)):
                with seeded(derive_seed("evaluation", *prompt["input_ids"])):
                    rewards[row] = torch.tensor([*self.rewards(prompt, text).values()])
        except ToolkitError as error:
            self._failure = str(error)
        predictions = {"text": texts, "rewards": rewards, "failure": [self._failure] * len(texts)}
        return Loss(-rewards.sum(1), terms=self._reward_terms(rewards), predictions=predictions)

    def _reward_terms(self, rewards: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the terms that average `rewards`, of shape [completions, functions], over the completions."""
        parts = {f"reward_{name}": column for name, column in zip(self.rewards.functions, rewards.T, strict=True)}
        ones = rewards.new_ones(len(rewards))
        return {name: (values, ones) for name, values in ({"reward": rewards.sum(1)} | parts).items()}

    def metrics(self, scores: Scores) -> dict[str, float]:
        for failure in filter(None, scores.predictions["failure"]):
            raise ToolkitError(failure)
        return {"truncated": count_truncated(scores.predictions["text"])}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {"prompt": example["prompt"], "generated_reply": prediction["text"]}
        line |= {"true_reply": example["answer"]} if "answer" in example else {}
        line |= self.scorer.describe(prediction["text"], example.get("answer"))
        terms = self._reward_terms(prediction["rewards"][None])
        return line | {name: values.item() for name, (values, _) in terms.items()}

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        return example["input_ids"], example.get("answer", "")


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    """peft would leave the whole adapter trainable afterwards, whatever was frozen."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    with model.disable_adapter():
        yield
    for weight in frozen:
        weight.requires_grad_(False)


class Rollouts:
    """`examples` are the latest completions, as `GRPO` trains on them. In a `Run`'s `state`, they outlast a kill."""

    def __init__(self, accelerator: Accelerator, model: Any, objective: GRPO) -> None:
        self.accelerator = accelerator
        self.model = model
        self.objective = objective
        self.examples: list[dict[str, Any]] = []

    def sample(self, prompts: Sequence[Any], seed: int) -> None:
        """Sample a group for each prompt. Call it on every process. They share the work, and each gets all groups."""
        accelerator = self.accelerator
        settings = self.objective.settings
        size = settings.group_size
        rows = [prompt for prompt in prompts for _ in range(size)]
        seeds = [derive_seed(seed, "sample", *place) for place in product(range(len(prompts)), range(size))]
        batches = cut([len(row["input_ids"]) for row in rows], settings.generation_batch_size)

        def own_share() -> dict[int, dict[str, Any]]:
            found: dict[int, dict[str, Any]] = {}
            for places in batches[accelerator.process_index :: accelerator.num_processes]:
                completed = self._complete([rows[at] for at in places], [seeds[at] for at in places])
                found |= zip(places, completed, strict=True)
            return found

        with gathered(self.model), evaluation_mode(self.model), torch.no_grad(), accelerator.autocast():
            found = {at: example for share in on_all(accelerator, own_share) for at, example in share.items()}
        is_untrained = all("beta" in example for example in self.examples)
        self.examples = [found[at] for at in range(len(rows))]
        for first in range(0, len(rows), size):
            _add_advantages(self.examples[first : first + size])
        if is_untrained and not any(example["advantage"] for example in self.examples):
            # Until a reward has differed, the KL term is left out too, so that the gradient is exactly zero.
            self.examples = [example | {"beta": 0.0} for example in self.examples]

    def _complete(self, prompts: list[Any], seeds: list[int]) -> list[dict[str, Any]]:
        objective = self.objective
        settings = objective.settings
        ids = [prompt["input_ids"] for prompt in prompts]
        stop_ids = stop_ids_of(self.model, objective.stop_ids)
        sampler = _Sampler(seeds, settings.temperature)
        with explained("while sampling", "Lower --generation-batch-size or --max-new-tokens."):
            completions = complete(self.model, ids, stop_ids, settings.max_new_tokens, logits_processor=[sampler])
        log_probabilities = torch.cat(sampler.log_probabilities, 1).tolist()
        examples = []
        for prompt, seed, completion, logs in zip(prompts, seeds, completions, log_probabilities, strict=True):
            with seeded(seed):  # for a reward that draws at random
                rewards = objective.rewards(prompt, decode_reply(objective.tokenizer, completion, stop_ids))
            example = {"prompt_ids": prompt["input_ids"], "completion_ids": completion, "rewards": rewards}
            sampled = {"sampled": logs[: len(completion)]} if settings.updates_per_rollout > 1 else {}
            examples.append(example | sampled)
        return examples

    def state_dict(self) -> dict[str, Any]:
        return {"examples": json.dumps(self.examples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.examples = json.loads(state["examples"])


def _add_advantages(group: list[dict[str, Any]]) -> None:
    totals = [sum(example["rewards"].values()) for example in group]
    mean = fmean(totals)
    deviation = stdev(totals)
    for example, total in zip(group, totals, strict=True):
        example["advantage"] = (total - mean) / (deviation + LEAST_SPREAD) if deviation > TIE else 0.0


class _Sampler:
    """Draws each row's token, and leaves greedy search no other.

    The token with the highest logit plus Gumbel noise is a true sample, and rounding changes it only in a near tie.
    A place in the cumulative distribution would move with every token before it. To need little noise, all drawn on
    the host, a block of the vocabulary is sampled first, and then a token in it.
    """

    def __init__(self, seeds: list[int], temperature: float) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.temperature = temperature
        self.log_probabilities: list[Tensor] = []
        self._noise: list[Tensor] = []

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        side = math.isqrt(scores.shape[1] - 1) + 1
        logits = F.pad(scores / self.temperature, (0, side**2 - scores.shape[1]), value=-math.inf)
        blocks = logits.unflatten(1, (side, side))
        totals = blocks.logsumexp(2)
        noise = self._next_noise(side, scores.device)
        block = (totals + noise[:, :side]).argmax(1, keepdim=True)
        within = blocks.take_along_dim(block[..., None], 1)[:, 0]
        token = block * side + (within + noise[:, side:]).argmax(1, keepdim=True)
        self.log_probabilities.append(logits.gather(1, token) - totals.logsumexp(1, keepdim=True))
        return torch.full_like(scores, -math.inf).scatter_(1, token, 0.0)

    def _next_noise(self, side: int, device: torch.device) -> Tensor:
        if not self._noise:
            shape = (TOKENS_PER_DRAW, 2 * side)
            uniform = torch.stack([torch.rand(shape, generator=own, dtype=torch.float64) for own in self.generators], 1)
            self._noise = list(to_device(-(-uniform.log()).log().float(), device))
        return self._noise.pop()
