"""Group relative policy optimisation (Shao et al., 2024): prompts, rewards, the loss and the rollouts.

Every token of the batch has the same weight, and the rollouts are the same on any number of processes.
"""

import inspect
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from difflib import get_close_matches
from functools import partial
from inspect import Parameter
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed, seeded
from toolkit.data.columns import Columns, Row
from toolkit.data.examples import ORIGIN, Encoded, Tell, decode
from toolkit.data.order import evenly_spaced
from toolkit.data.padding import IGNORED
from toolkit.loss import Loss, Scores
from toolkit.models.fast_paths import FastPaths
from toolkit.models.fsdp import gathered
from toolkit.settings.tasks import EXACT_MATCH, GRPOSettings
from toolkit.tasks.built_in import Formula, with_terms
from toolkit.tasks.causal_lm import FrozenModel
from toolkit.tasks.chat import ChatEncoder, is_conversation, prompt_part, tools_of
from toolkit.tasks.generation import count_truncated, decode_reply, is_exact, stop_ids_of
from toolkit.tasks.replies import Replies
from toolkit.tasks.reward import RewardModel
from toolkit.tasks.sampling import leaves_room, sample
from toolkit.tasks.scorer import is_number, load_function, users_code

ANSWER_NAMES = "answer", "ground_truth final_answer", "solution target", "completion output response label"
RENAMED = {"prompt": "prompt_column", "completion": "completion_column"}  # A reward gets these columns by other names.
LARGEST = 1e30  # A reward is below this, so that fp32 can hold a sum of rewards.
ROUNDING = 1e-5  # A gap of fewer nats from the reference is rounding, which Adam would magnify into a whole step.
EPSILON = 1e-4  # This is added to a group's standard deviation.
TIE = 1e-12  # A smaller standard deviation comes from adding floats, as in 0.1 + 0.2 against 0.3.
GRACE_SECONDS = 10.0  # An interrupted reward has this long to stop, before its process is ended.


class PromptEncoder(ChatEncoder):
    """Makes examples with the prompt's `input_ids`, the `prompt` itself, the other `columns` and any true `answer`.

    For a reward model, an example also has the prompt's `messages` and `tools`. A prompt that leaves no room in
    `max_length` for `max_new_tokens` is dropped.
    """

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
        arguments = ",".join(filter(self._rewards.reads, columns.others(parts.values())))
        return parts | {"the rewards' arguments": arguments or None}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        example = self.encode_input(row, tell)
        if example is None or not leaves_room(self, example, tell):
            return
        part = prompt_part(row)
        prompt = self.prompt_messages(row) if is_conversation(row.get(part)) else row.text(part)
        others = {name: value for name, value in row.record.values.items() if name != row.columns[part]}
        example |= {"prompt": prompt, "columns": others, ORIGIN: Path(row.record.where).name}
        if "answer" in row.columns:
            if not row.text("answer").strip():
                raise row.error(f"{row.columns['answer']!r} is empty. Fill it in, or remove the row.")
            example["answer"] = row.text("answer")
        if self._rewards.models:
            if self.is_chat(row) and isinstance(self.prompt(row), str):
                raise row.error("the prompt is rendered or begins the reply. A reward model needs it as messages.")
            example |= {"messages": self.prompt_messages(row), "tools": tools_of(row)}
        self._rewards.check(example)
        yield Encoded(example, example["input_ids"])

    def show(self, example: Mapping[str, Any]) -> str:
        answer = f", to match {example['answer']!r}" if "answer" in example else ""
        return f"{decode(self.tokenizer, example['input_ids'])}⟦sampled{answer}⟧"


class Rewards:
    """Calls the rewards. Each of `given` is `exact_match`, `file.py:function`, a function, or a reward model's name.

    A function's arguments are passed by name: `completion`, `prompt` and the record's other columns.
    """

    def __init__(self, given: Sequence[str | Callable[..., float]], settings: GRPOSettings) -> None:
        self.answer_pattern = settings.answer_pattern or None
        self.timeout = settings.reward_timeout
        self.functions: dict[str, Any] = {}
        self.models: dict[str, RewardModel] = {}
        self.parameters: dict[str, list[Parameter]] = {}
        for item in given:
            name = item.rpartition(":")[2] if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
            is_model = isinstance(item, str) and _names_a_model(item)
            if is_model:
                name = f"model_{len(self.models) + 1}" if self.models else "model"
            if name in self.functions:
                raise ToolkitError(f"Two rewards are called {name}, under which both would be logged. Rename one.")
            if item == EXACT_MATCH:
                self.functions[name] = None
            elif is_model:
                self.functions[name] = self.models[name] = RewardModel(str(item))
            else:
                self.functions[name] = item if callable(item) else load_function("--reward", item)
                self.parameters[name] = [*inspect.signature(self.functions[name]).parameters.values()]

    def __call__(self, example: Mapping[str, Any], completion: str) -> dict[str, float]:
        """Return each reward by its name, for an example of `PromptEncoder`."""
        return {name: self._score(name, example, str(completion)) for name in self.functions}

    def reads(self, column: str) -> bool:
        return any(_takes(parameters, RENAMED.get(column, column)) for parameters in self.parameters.values())

    def check(self, example: Mapping[str, Any]) -> None:
        """Refuse a function with a parameter that has no value in the example, or that looks like a misspelled one."""
        for name, model in self.models.items():
            with users_code(_subject(name, example), "Change the record to suit the reward model's template."):
                model.text(example, "")
        offered = _offered(example, "")
        for name, parameters in self.parameters.items():
            spare = offered.keys() - {parameter.name for parameter in parameters}
            for parameter in parameters:
                is_needed = parameter.default is Parameter.empty or get_close_matches(parameter.name, spare, 1, 0.85)
                is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
                if is_needed and parameter.name not in offered and not is_variadic:
                    raise ToolkitError(
                        f"{_subject(name, example)} takes {parameter.name!r}, which matches nothing in {[*offered]}."
                    )
            if not _takes(parameters, "completion"):
                raise ToolkitError(f"{_subject(name, example)} has no parameter 'completion'. Add one.")

    def _score(self, name: str, example: Mapping[str, Any], completion: str) -> float:
        function = self.functions[name]
        if function is None:
            return float(is_exact(completion, example["answer"], self.answer_pattern))
        parameters = self.parameters.get(name, [])
        given = {key: deepcopy(cell) for key, cell in _offered(example, completion).items() if _takes(parameters, key)}
        by_place = [given.pop(item.name, item.default) for item in parameters if item.kind is Parameter.POSITIONAL_ONLY]
        subject = _subject(name, example)
        case = f"The prompt was {example['prompt']!r:.200}, and the completion {completion!r:.200}."
        late = f"{subject} did not return within --reward-timeout {self.timeout:g} seconds. {case}"
        with time_limit(self.timeout, late), users_code(subject, case):
            value = function(example, completion) if name in self.models else function(*by_place, **given)
        if not is_number(value) or isinstance(value, complex) or not abs(float(value)) < LARGEST:
            raise ToolkitError(f"{subject} returned {value!r:.60}, which is not a finite number. {case}")
        return float(value)


def _names_a_model(reward: str) -> bool:
    is_function = reward.endswith(".py") or (":" in reward and not Path(reward).expanduser().is_dir())
    return reward != EXACT_MATCH and not is_function


def _offered(example: Mapping[str, Any], completion: str) -> dict[str, Any]:
    columns = {RENAMED.get(name, name): cell for name, cell in example.get("columns", {}).items()}
    return {"prompt": example["prompt"], "completion": completion} | columns


def _takes(parameters: list[Parameter], name: str) -> bool:
    return any(parameter.name == name or parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _subject(name: str, example: Mapping[str, Any]) -> str:
    return f"{example.get(ORIGIN, 'An example')}: the reward {name}"


class _Timeout(BaseException):
    """Interrupts a reward. It is not an `Exception`, so that the usual handlers let it pass."""


@contextmanager
def time_limit(seconds: float, message: str) -> Iterator[None]:
    """Raise `ToolkitError(message)` if the block takes longer than `seconds`. With 0, there is no limit.

    The block stays in its thread, since it may use signals or thread-local state. An alarm interrupts it. If it
    survives the alarm, or is outside the main thread and gets none, its process prints the message and ends.
    """
    expired = threading.Event()

    def interrupt(*_: Any) -> None:
        expired.set()
        raise _Timeout

    def end_process() -> None:
        os.write(2, f"Error: {message}\n".encode(errors="replace"))
        os._exit(1)

    with suppress(_Timeout), ExitStack() as undo:
        if seconds:
            watchdog = threading.Timer(seconds + GRACE_SECONDS, end_process)
            watchdog.start()
            undo.callback(watchdog.cancel)
        if seconds and hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
            old_handler = signal.signal(signal.SIGALRM, interrupt) or signal.SIG_DFL
            undo.callback(signal.signal, signal.SIGALRM, old_handler)
            old_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
            undo.callback(signal.setitimer, signal.ITIMER_REAL, *old_timer)
        yield
    if expired.is_set():  # The block may have caught the interruption.
        raise ToolkitError(message)


def grpo_loss(
    policy: Tensor, sampled: Tensor, reference: Tensor | None, advantages: Tensor, mask: Tensor, settings: Any
) -> Loss:
    """Return the clipped policy loss, plus Schulman's estimate of the KL. This is the default formula of `GRPO`."""
    ratio = (policy - sampled).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages
    losses = -plain.minimum(clipped)
    terms = {"clipped": ((clipped < plain) & mask).sum(1)}
    if reference is not None:
        gap = reference - policy
        divergence = ratio * (gap.exp() - gap - 1)
        losses = losses + settings.beta * divergence
        terms["kl"] = (divergence * mask).sum(1)
    return Loss((losses * mask).sum(1), mask.sum(1), terms)


def _ignores_ties(formula: Formula) -> bool:
    """Return whether a completion with no advantage gives the formula no loss, no gradient and nothing to log."""
    with torch.enable_grad():
        policy = torch.tensor([[-0.5, -2.0, -7.0]], requires_grad=True)
        mask = torch.ones_like(policy, dtype=torch.bool)
        loss = with_terms(formula(policy, policy.detach() - 0.4, None, torch.zeros(1, 1), mask), {})
        (gradient,) = torch.autograd.grad(loss.sums.sum(), policy, materialize_grads=True)
    terms = [term[0] if isinstance(term, tuple) else term for term in (loss.terms or {}).values()]
    return loss.penalty is None and not any(values.any() for values in (loss.sums, gradient, *terms))


class GRPO(Replies):
    """Trains on the examples of `Rollouts`.

    Evaluation takes the prompts of `PromptEncoder` and completes them greedily. Its loss is minus the reward.
    `reference` is for `beta`; without one, it is the model with its adapter off. `rewards` replace the settings'.

    `loss(policy, sampled, reference, advantages, mask)` replaces the formula. The first three are each token's
    log-probability now, when it was sampled, and under the reference, which is None without `beta`. They and `mask`
    are [completions, tokens], and `advantages` is [completions, 1].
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
        *,
        loss: Formula | None = None,
    ) -> None:
        super().__init__(tokenizer, stop_ids, settings.max_new_tokens)
        self.scorer.answer_pattern = settings.answer_pattern or None
        self.settings = settings
        self.rows_per_example = settings.group_size
        self.generates_in_evaluation = True
        self.rewards = Rewards([] if settings.predict else rewards or settings.rewards, settings)
        self.reference = reference  # A `Run` places the modules that its objective holds on the device.
        self.reward_models = [model.load() for model in self.rewards.models.values()]
        self._frozen = FrozenModel(reference)
        self._policy_loss = loss or partial(grpo_loss, settings=settings)
        self._skips_ties = not settings.beta and _ignores_ties(self._policy_loss)
        self._failure = ""  # This is a reward's first error in evaluation, which `metrics` raises on every process.

    def check(self, model: nn.Module, data: Any) -> None:
        has_reference = self.reference is not None or hasattr(model, "disable_adapter")
        if self.settings.beta and not has_reference and not self.settings.eval_only:
            raise ToolkitError("--beta needs a reference model, or an adapter to switch off.")
        self._failure = ""
        prompts = [data[place] for place in evenly_spaced(len(data), 4)]
        for prompt in prompts:
            self.rewards.check(prompt)
        super().check(model, [self._row(self._stand_in(prompt, length)) for prompt in prompts for length in (4, 8)])
        if "answer" in data[0]:
            self.scorer.rehearse([data[place]["answer"] for place in evenly_spaced(len(data), 64)])
        if self.reference is not None:
            self._frozen.check(self.fast_paths)

    def length(self, example: Any) -> int:
        if "advantage" in example:
            return len(self._row(example)["input_ids"])
        return len(example["input_ids"]) + self.max_new_tokens

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        """Collate rollouts. Prompts get stand-in completions, so that a run can measure the memory of real ones."""
        are_prompts = "advantage" not in examples[0]
        rollouts = [self._stand_in(example, self.max_new_tokens) for example in examples] if are_prompts else examples
        batch = super().collate([self._row(rollout) for rollout in rollouts])
        lengths = torch.tensor([len(rollout["completion_ids"]) for rollout in rollouts])
        starts = torch.tensor([len(rollout["prompt_ids"]) - 1 for rollout in rollouts])
        offsets = torch.arange(int(lengths.max()))
        batch["completion_mask"] = offsets < lengths[:, None]
        batch["completion_places"] = (starts[:, None] + offsets).clamp(max=batch["input_ids"].shape[1] - 1)
        batch["advantages"] = torch.tensor([[rollout["advantage"]] for rollout in rollouts])
        batch["has_kl"] = torch.tensor([["beta" not in rollout] for rollout in rollouts])
        batch["rewards"] = torch.tensor([[*rollout["rewards"].values()] for rollout in rollouts])
        if "sampled" in rollouts[0]:
            batch["sampled"] = pad_sequence(
                [torch.tensor(rollout["sampled"]) for rollout in rollouts], batch_first=True
            )
        return batch | ({"prompts": examples} if are_prompts else {})

    def _stand_in(self, prompt: Any, length: int) -> dict[str, Any]:
        ids = prompt["input_ids"]
        rewards = dict.fromkeys(self.rewards.functions, 0.0)
        completion = [*islice(cycle(ids), length)]
        return {"prompt_ids": ids, "completion_ids": completion, "advantage": 1.0, "rewards": rewards}

    def _row(self, rollout: Any) -> dict[str, list[int]]:
        """Return the row that the model runs on. A completion that cannot affect the loss gets only two tokens."""
        ids = rollout["prompt_ids"] + rollout["completion_ids"]
        if self._skips_ties and not rollout["advantage"]:
            return {"input_ids": ids[:2], "labels": ids[:2]}
        return {"input_ids": ids, "labels": [IGNORED] * len(rollout["prompt_ids"]) + rollout["completion_ids"]}

    def _loss(self, model: Any, batch: Mapping[str, Any], fast_paths: FastPaths, run_model: Callable[[], Any]) -> Loss:
        if "prompts" in batch and not model.training:
            return self._evaluated(model, batch)
        mask = batch["completion_mask"]
        places = batch["completion_places"]
        temperature = self.settings.temperature
        score = partial(fast_paths.score_targets, targets=batch["shift_labels"], temperature=temperature)
        reference = None
        if self.settings.beta and self.reference is not None:
            reference = -self._frozen.score(batch, fast_paths, temperature).losses.gather(1, places)
        elif self.settings.beta:
            with torch.no_grad(), _adapter_off(model):
                reference = -score(partial(self._forward, model, batch, fast_paths)).losses.gather(1, places)
        policy = -score(run_model).losses.gather(1, places).where(mask, 0)
        if reference is not None:
            differs = mask & batch["has_kl"] & ((reference - policy).abs() > ROUNDING)
            reference = reference.where(differs, policy.detach())
        loss = self._policy_loss(policy, batch.get("sampled", policy.detach()), reference, batch["advantages"], mask)
        return with_terms(loss, self._reward_terms(batch["rewards"]) | {"completion_length": mask.sum(1)})

    def _evaluated(self, model: Any, batch: Mapping[str, Any]) -> Loss:
        with gathered(model):
            texts = self.generate(model, [prompt["input_ids"] for prompt in batch["prompts"]])
        rewards = torch.zeros_like(batch["rewards"])
        try:
            for row, prompt in enumerate([] if self._failure else batch["prompts"]):
                with seeded(derive_seed("evaluation", *prompt["input_ids"])):
                    rewards[row] = torch.tensor([*self.rewards(prompt, texts[row]).values()])
        except ToolkitError as error:
            self._failure = str(error)
        predictions = {"text": texts, "rewards": rewards, "failure": [self._failure] * len(texts)}
        return Loss(-rewards.sum(1), terms=self._reward_terms(rewards), predictions=predictions)

    def _reward_terms(self, rewards: Tensor) -> dict[str, Tensor]:
        """Return each completion's total reward and its parts, from `rewards` of shape [completions, functions]."""
        parts = {f"reward_{name}": column for name, column in zip(self.rewards.functions, rewards.T, strict=True)}
        return {"reward": rewards.sum(1)} | parts

    def metrics(self, scores: Scores) -> dict[str, float]:
        if failure := next(filter(None, scores.predictions["failure"]), None):
            raise ToolkitError(failure)
        return {"truncated": count_truncated(scores.predictions["text"])}

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        line = {"prompt": example["prompt"], "generated_reply": prediction["text"]}
        if "answer" in example:
            line["true_reply"] = example["answer"]
        line |= self.scorer.describe(prediction["text"], example.get("answer"))
        terms = self._reward_terms(prediction["rewards"][None])
        return line | {name: values.item() for name, values in terms.items()}

    def _last_reply(self, example: Any) -> tuple[list[int], str]:
        return example["input_ids"], example.get("answer", "")


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    """Switch the adapter off. Frozen weights stay frozen afterwards, which peft alone does not ensure."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    with model.disable_adapter():
        yield
    for weight in frozen:
        weight.requires_grad_(False)


class Rollouts:
    """Samples completions, and holds the latest as `examples`. Pass it in a `Run`'s `state` to checkpoint them."""

    def __init__(self, accelerator: Accelerator, model: Any, objective: GRPO) -> None:
        self.accelerator = accelerator
        self.model = model
        self.objective = objective
        self.examples: list[dict[str, Any]] = []

    def sample(self, prompts: Sequence[Any], seed: int) -> None:
        """Sample a group for each prompt. Call it on every process. They share the work, and each gets all groups."""
        objective = self.objective
        settings = objective.settings
        size = settings.group_size
        rows = [prompt for prompt in prompts for _ in range(size)]
        seeds = [derive_seed(seed, "sample", *place) for place in product(range(len(prompts)), range(size))]
        stop_ids = stop_ids_of(self.model, objective.stop_ids)

        def rewarded(at: int, completion: list[int], logs: list[float]) -> dict[str, Any]:
            with seeded(seeds[at]):  # A reward may draw random numbers.
                rewards = objective.rewards(rows[at], decode_reply(objective.tokenizer, completion, stop_ids))
            example = {"prompt_ids": rows[at]["input_ids"], "completion_ids": completion, "rewards": rewards}
            return example | ({"sampled": logs} if settings.updates_per_rollout > 1 else {})

        is_untrained = all("beta" in example for example in self.examples)
        ids = [row["input_ids"] for row in rows]
        self.examples = sample(self.accelerator, self.model, ids, seeds, stop_ids, settings, rewarded)
        for first in range(0, len(rows), size):
            _add_advantages(self.examples[first : first + size])
        if is_untrained and not any(example["advantage"] for example in self.examples):
            # Until a reward has differed, the KL term is left out too, so that the gradient is exactly zero.
            self.examples = [example | {"beta": 0.0} for example in self.examples]

    def state_dict(self) -> dict[str, Any]:
        return {"examples": json.dumps(self.examples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.examples = json.loads(state["examples"])


def _add_advantages(group: list[dict[str, Any]]) -> None:
    totals = [sum(example["rewards"].values()) for example in group]
    mean = fmean(totals)
    deviation = stdev(totals)
    for example, total in zip(group, totals, strict=True):
        example["advantage"] = (total - mean) / (deviation + EPSILON) if deviation > TIE else 0.0
