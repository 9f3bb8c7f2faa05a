"""From a record's prompt and replies to tokens and labels. Every encoder for a causal model builds on this.

The encoder comes first. The functions after it read the usual formats of a conversation into messages.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Any

from toolkit.base.errors import ToolkitError
from toolkit.checkpoint.saved_settings import MEMO
from toolkit.data.columns import Columns, Row, as_structure, as_text, match
from toolkit.data.examples import Encoder, Tell, decode, special_edges
from toolkit.data.padding import IGNORED
from toolkit.data.tokens import pretruncate
from toolkit.models.pretrained import make_special
from toolkit.settings.tasks import ChatSettings
from toolkit.tasks.chat_template import (
    IMAGE,
    REASONING,
    REASONING_KEYS,
    REPLY,
    TAKES_PARTS,
    ChatTemplate,
    Message,
    Passage,
    TemplateError,
    complete_template,
    turns,
)

PROMPT_NAMES = "prompt", "instruction", "question query problem", "input source"
CONVERSATION_NAMES = "messages", "conversations conversation chat dialog dialogue"
MESSAGE_PARTS = ("messages", "prompt", "instruction", "completion", "chosen", "rejected")
READ_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", "reasoning_content"}
TEMPLATE_MARKER = re.compile(r"\s*(<s>|<bos>)?\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|<start_of_turn>|\[INST\])")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
TEXT_KEYS = ("content", "value", "text")
# A reply is left out of the loss if one of its WEIGHT_KEYS is 0 or false, or one of its MASKED_KEYS is true.
WEIGHT_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "step_loss_mask")
MASKED_KEYS = ("masked", "ignore")
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
IMAGE_KINDS = ("image", "image_url", "input_image")

Tokens = dict[str, list[int]]


class ChatEncoder(Encoder):
    """Reads a row's prompt in one way for training, scoring and predicting.

    A prompt is either a list of messages, which the chat template renders, or a text that the reply continues.

    If a subclass has "images" among its `file_parts` and detects that part, messages may have images. Each is
    `<image>` in its message's text, and the template gets the content as a list of parts, as it does from a processor.
    """

    settings: ChatSettings

    def __init__(self, tokenizer: Any, settings: ChatSettings) -> None:
        super().__init__(tokenizer, settings)
        if tokenizer.eos_token is None:
            raise ToolkitError("The tokenizer has no EOS token to end a reply with. Use a causal model's tokenizer.")
        self.as_chat = bool(tokenizer.chat_template) if settings.as_chat is None else settings.as_chat
        self._bos = "".join(tokenizer.convert_ids_to_tokens(special_edges(tokenizer)[0]))
        self._template: ChatTemplate | None = None
        self._ends = [tokenizer.eos_token]
        vars(tokenizer)[TAKES_PARTS] = "images" in self.file_parts

    @property
    def stop_ids(self) -> list[int]:
        """The ids of the tokens that end a reply or a tool call."""
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(self._ends)))

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        given = settings.prompt_column or settings.messages_column or settings.text_column
        prompt = columns.sole("--prompt-column", given, *CONVERSATION_NAMES, *PROMPT_NAMES, "text content")
        return self.prompt_columns(columns, prompt)

    def prompt_columns(self, columns: Columns, prompt: str | None, *taken: str) -> dict[str, str | None]:
        """Return the columns that make up a prompt. Alpaca's `instruction` is followed by its `input`."""
        optional = columns.present("system", "system_prompt", "tools", "history")
        if prompt is None or match("instruction", [prompt]) is None:
            return {"prompt": prompt} | optional
        extra = columns.find("--prompt-column", None, "input", "context", taken=taken)
        return {"instruction": prompt, "input": extra} | optional

    def file_cells(self, row: Row) -> list[Any]:
        """Return the files in the row's own column or, if that has none, those in its messages' parts."""
        return super().file_cells(row) or [image for part in _conversations(row) for image in _images(row.get(part))]

    def is_chat(self, row: Row) -> bool:
        """Return whether the row needs the chat template: by `as_chat`, or because it has more than two plain texts."""
        if "text" in row.columns:
            return False
        if row.columns.keys() & {"messages", "instruction"} or (self.as_chat and "prompt" in row.columns):
            return True
        return bool(_conversations(row) or system_of(row) or as_structure(row.get("history")) or tools_of(row))

    def survey(self, rows: Iterable[Row]) -> dict[str, bool]:
        facts = {"chat": False, "tools": False}
        for row in filter(self.is_chat, rows):
            messages = [message for part in _conversations(row) for message in messages_of(row, part)]
            used = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
            facts = {"chat": True, "tools": facts["tools"] or used or bool(tools_of(row))}
        return facts

    def adopt(self, facts: dict[str, bool]) -> None:
        self.tokenizer.init_kwargs.get(MEMO, {})["as_chat"] = facts["chat"] or self.as_chat
        if facts["chat"]:
            complete_template(self.tokenizer, tools=facts["tools"])
            try:
                self._template = ChatTemplate(self.tokenizer)
            except TemplateError as error:
                way_out = "Give another --chat-template, or use prompt and completion columns with --no-as-chat."
                raise ToolkitError(f"Cannot tell which tokens are replies: {error} {way_out}") from error
            self._ends.append(self._template.end_of_turn)
            if facts["tools"]:
                self._ends.append(self._template.end_of_call)
            make_special(self.tokenizer, [token for token in self._ends if token in self.settings.add_tokens])

    def prepare_for_inputs(self, rows: Iterable[Row]) -> None:
        self.adopt(self.survey(rows))

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        """Return the tokens that come before a reply in training."""
        prompt = self.prompt(row) if row.get(prompt_part(row)) != [] else ""
        if isinstance(prompt, str) and prompt.strip():
            whole = self.tokenize_text(row, prompt, turns(assistant=""))
        elif isinstance(prompt, list) and any(message["role"] in ("user", "tool") for message in prompt):
            (whole,) = self.tokenize_chat(row, prompt, turns(assistant=REPLY), tell)
        else:
            tell("records left out because they have no prompt")
            return None
        length = next((at for at, label in enumerate(whole["labels"]) if label != IGNORED), self.max_length)
        if length >= self.max_length:
            tell(f"records left out because their prompt fills --max-length {self.max_length}")
            return None
        return {"input_ids": whole["input_ids"][:length]}

    def prompt(self, row: Row) -> list[Message] | str:
        """Return the messages to reply to, or the text to continue: a plain, a rendered or a prefilled prompt."""
        part = prompt_part(row)
        if not self.is_chat(row):
            return row.text(part)
        messages = self.prompt_messages(row)
        with self._using_template(row) as template:
            is_text = not is_conversation(row.get(part))
            if not is_text and messages and messages[-1]["role"] == "assistant":
                return template.prefilled(messages, tools_of(row))
            only_message = messages[0]["content"] if len(messages) == 1 else ""
            text = row.text(part) if is_text else only_message
            if template.is_rendered(text):
                if not all(message["content"].strip() in text for message in messages):
                    raise row.error("the prompt is already rendered, so its system, history or input cannot be added.")
                return text
            if is_text and TEMPLATE_MARKER.match(text):
                raise TemplateError("the prompt seems to be rendered by another chat template (--no-as-chat keeps it).")
        return messages

    def prompt_messages(self, row: Row) -> list[Message]:
        """Return the prompt's messages. They end with an assistant's message only if the reply is to continue it."""
        part = prompt_part(row)
        messages = prompt_of(row, part)
        if not is_conversation(row.get(part)) or messages[-1]["role"] != "assistant":
            return messages
        choice = self.settings.last_reply
        if not choice and (self.settings.prompt_column or match(row.columns[part], " ".join(PROMPT_NAMES).split())):
            choice = "continue"
        if not choice and self.settings.predict:
            choice = "drop"
        if choice == "drop" or not (messages[-1]["content"].strip() or "tool_calls" in messages[-1]):
            while messages and messages[-1]["role"] in ("assistant", "system"):
                messages.pop()
        elif not choice:
            raise row.error(
                f"{row.columns[part]!r} ends with an assistant's message. Give --last-reply continue if that message "
                "begins the reply, or --last-reply drop to leave it out."
            )
        return messages

    def reply(self, row: Row, part: str) -> list[Message]:
        """Return a cell's messages. In a chat, a plain text loses its end token, since the template adds one."""
        messages = messages_of(row, part, "assistant")
        if messages and self.is_chat(row) and not is_conversation(row.get(part)):
            ends = "|".join(map(re.escape, self._ends))
            return turns(assistant=re.sub(rf"({ends})\s*\Z", "", row.text(part)))
        return messages

    def tokenize_chat(
        self, row: Row, prompt: list[Message], reply: list[Message], tell: Tell, expand: Callable[[str], str] = str
    ) -> list[Tokens]:
        """Tokenise a conversation, with labels for the assistant's messages in `reply` whose weight is not 0.

        `expand` takes a beginning of the rendered text, and replaces its placeholders with their images' tokens.
        """
        messages = prompt + reply
        trained = [place for place, message in enumerate(reply, len(prompt)) if is_trained(message)]
        with self._using_template(row) as template:
            passages = template.passages(messages, tools_of(row), trained, drop_reasoning=self.settings.drop_reasoning)
        for key in sorted({key for message in messages for key in message} - READ_KEYS):
            if key not in str(self.tokenizer.chat_template):
                tell(f"conversations in which a message has {key[:40]!r}, which is not read")
        found = []
        for text, replies in passages:
            # A processor lets the tokenizer add the BOS that its template leaves out.
            bos = self._bos if "images" in self.file_parts and not text.startswith(self._bos) else ""
            spans = [(len(bos + expand(text[:start])), len(bos + expand(text[:end]))) for start, end in replies]
            found.append(self._tokenize_passage(Passage(bos + expand(text), spans), bos))
        return found

    def tokenize_text(self, row: Row, prompt: str, reply: list[Message]) -> Tokens:
        """Tokenise a text and the reply that continues it. The reply ends with EOS or, in a chat, as a turn does."""
        if len(reply) > 1 or reply[0].keys() - {"role", "content"} or reply[0]["role"] != "assistant":
            raise row.error("the prompt is already rendered or begins the reply, so the reply must be one plain text.")
        start = implied_bos = self._bos
        end = self.tokenizer.eos_token
        if self.is_chat(row):
            with self._using_template(row) as template:
                start = template.bos
                end = template.closing
                implied_bos = ""
        if not (prompt + reply[0]["content"]).startswith(start):
            prompt = start + prompt
        text = prompt + reply[0]["content"].removesuffix(end) + end
        return self._tokenize_passage(Passage(text, [(len(prompt), len(text))]), implied_bos)

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def truncated(self, tokens: Tokens) -> Tokens | None:
        """Truncate after the last target within `max_length`, if there is one. A first token is never a target."""
        targets = [at for at, label in enumerate(tokens["labels"][: self.max_length]) if label != IGNORED and at]
        return {name: values[: targets[-1] + 1] for name, values in tokens.items()} if targets else None

    def show(self, example: Mapping[str, Any]) -> str:
        ids, labels = example["input_ids"], example["labels"]
        runs = groupby(range(len(ids)), key=lambda place: place > 0 and labels[place] != IGNORED)
        texts = ((trained, decode(self.tokenizer, [ids[place] for place in places])) for trained, places in runs)
        return "".join(f"⟦{text}⟧" if trained else text for trained, text in texts)

    def _tokenize_passage(self, passage: Passage, implied: str = "") -> Tokens:
        """Return `input_ids` up to the last reply's end or well past `max_length`, and `labels` for the replies.

        Where a token would span a prompt's end, the two sides are tokenised apart, as they are in generation.
        If that would alter the text, the spanning token is trained on. `implied` is a BOS at the start that the
        tokenizer adds by itself, since SentencePiece tokenises what follows a spelled-out one differently.
        """
        own = special_edges(self.tokenizer)[0] if implied else []
        text = pretruncate(passage.text[len(implied) :], self.tokenizer, self.max_length, side="right")
        edges = [min(max(0, at - len(implied)), len(text)) for reply in passage.replies for at in reply]
        heads = self.token_ids([text[:edge] for edge in edges])
        ids = heads[-1]
        places = [len(commonprefix([head, ids])) for head in heads]
        if places != [len(head) for head in heads]:
            pieces = self.token_ids([text[start:end] for start, end in pairwise([0, *edges])])
            apart = [token for piece in pieces for token in piece]
            if decode(self.tokenizer, apart) == decode(self.tokenizer, ids):
                ids = apart
                places = [sum(map(len, pieces[: count + 1])) for count in range(len(pieces))]
        labels = [IGNORED] * len(ids)
        for start, end in zip(places[::2], places[1::2], strict=True):
            labels[start:end] = ids[start:end]
        return {"input_ids": own + ids, "labels": [IGNORED] * len(own) + labels}

    @contextmanager
    def _using_template(self, row: Row) -> Iterator[ChatTemplate]:
        """Yield the chat template, and name the row if the template fails on it."""
        if self._template is None:
            raise row.error("this is a chat, but the training data has none. Give both one form, or see --no-as-chat.")
        try:
            yield self._template
        except TemplateError as error:
            raise row.error(f"{error} Give another --chat-template, or change the record to suit this one.") from error


def prompt_part(row: Row) -> str:
    return "instruction" if "instruction" in row.columns else "prompt"


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _conversations(row: Row) -> list[str]:
    return [part for part in MESSAGE_PARTS if part in row.columns and is_conversation(row.get(part))]


def is_conversation(value: Any) -> bool:
    turns = _turns(value)
    return bool(turns) and isinstance(turns[0], Mapping) and bool({"role", "from"} & _lowered(turns[0]).keys())


def messages_of(row: Row, part: str, role: str = "user") -> list[Message]:
    """Return a cell's messages, which are in the OpenAI or ShareGPT format. Plain text is one message from `role`."""
    if row.get(part) != [] and not is_conversation(row.get(part)):
        return [{"role": role, "content": row.text(part)}] if row.text(part).strip() else []
    return [_message(row, turn, number) for number, turn in enumerate(_turns(row.get(part)), 1)]


def prompt_of(row: Row, part: str) -> list[Message]:
    """Return a cell's messages, with the `system`, `history` and `input` that other columns hold."""
    messages = messages_of(row, part)
    if part == "instruction" and row.columns.get("completion") != "input" and row.text("input").strip():
        messages = [{"role": "user", "content": "\n\n".join(filter(None, [row.text(part), row.text("input")]))}]
    if not is_conversation(row.get(part)):
        history = _as_list(as_structure(row.get("history") or []))
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise row.error("'history' must be a list of [question, answer] pairs. Fix it, or see --ignore-columns.")
        turns = ((role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True))
        messages = [{"role": role, "content": as_text(text)} for role, text in turns] + messages
    system = system_of(row)
    if system and not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def system_of(row: Row) -> str:
    return next(filter(str.strip, map(row.text, ("system", "system_prompt"))), "")


def tools_of(row: Row) -> list[dict[str, Any]] | None:
    prompt = row.get("prompt")
    tools = _as_list(as_structure((prompt if isinstance(prompt, Mapping) else row).get("tools") or []))
    if not all(isinstance(tool, Mapping) and isinstance(tool.get("function", tool), Mapping) for tool in tools):
        raise row.error("'tools' must be a list of JSON schemas. Fix it, or see --ignore-columns.")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return _without_null_properties(wrapped) or None


def _without_null_properties(schema: Any, is_properties: bool = False) -> Any:
    """Remove null properties, which appear when Arrow gives every tool the parameters of all the others."""
    if isinstance(schema, list):
        return [_without_null_properties(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {name: value for name, value in schema.items() if value is not None or not is_properties}
    return {name: _without_null_properties(value, name == "properties") for name, value in kept.items()}


def _message(row: Row, turn: Any, number: int) -> Message:
    if not isinstance(turn, Mapping):
        raise row.error(f"message {number} must have a role and content, but is {str(turn)[:60]!r}. Fix it.")
    given = _lowered(turn)
    spelled = str(given.pop("role", None) or given.pop("from", None)).strip().lower()
    role = next((role for role, names in ROLES.items() if spelled in names), None)
    if role is None:
        raise row.error(f"message {number} has the role {spelled!r}. Use system, user, assistant or tool.")
    if media := [key for key in MEDIA_KEYS if given.get(key)]:
        raise row.error(f"message {number} holds more than text: it has {media[0]!r}. Remove it.")
    content = next((given.pop(name) for name in TEXT_KEYS if name in given), None)
    reasoning = next((given.pop(name) for name in REASONING_KEYS if isinstance(given.get(name), str)), "")
    weight = _weight(row, given, number)
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if spelled == "function_call":
        calls = content
        content = ""
    if content is None and not calls:
        raise row.error(f"message {number} has no content. Fix or remove it.")
    text, reasoning_in_parts = _text_and_reasoning(row, content, role, number)
    message = given | {"role": role, "content": text}
    if (reasoning or reasoning_in_parts).strip():
        message[REASONING] = reasoning or reasoning_in_parts
    if weight != 1:
        message["weight"] = weight
    if calls:
        message["tool_calls"] = [_call(row, call, number) for call in _as_list(as_structure(calls))]
    return message


def _weight(row: Row, given: dict[str, Any], number: int) -> float:
    """Return 1 for a message to train on and 0 otherwise, and remove the keys that say so from `given`."""
    weight = 1.0
    for key in [key for key in given if key in (*WEIGHT_KEYS, *MASKED_KEYS)]:
        value = given.pop(key)
        try:
            found = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
        except (TypeError, ValueError):
            raise row.error(f"message {number} has {key!r}: {str(value)[:40]}. Make it true, false or 0.") from None
        if key not in MASKED_KEYS and found not in (0, 1):
            raise row.error(f"message {number} has {key!r}: {found:g}, but replies cannot be weighted. Make it 0 or 1.")
        weight *= float(not found) if key in MASKED_KEYS else found
    return weight


def _text_and_reasoning(row: Row, content: Any, role: str, number: int) -> tuple[str, str]:
    """Return the text and the reasoning in a message's content, which may be a list of typed parts."""
    if not isinstance(content, list | Mapping):
        return as_text(content), ""
    text = ""
    reasoning = ""
    for part in _as_list(content):
        fields = _lowered(part) if isinstance(part, Mapping) else {"type": "text", "text": part}
        kind = str(fields.get("type", ""))
        is_reasoning = kind in REASONING_KEYS
        value = next((fields[name] for name in (kind, *TEXT_KEYS) if name in fields), None)
        if role == "tool" and not (isinstance(part, Mapping) and kind == "text" and isinstance(value, str)):
            return as_text(json.dumps(content, ensure_ascii=False)), ""
        if kind in IMAGE_KINDS and "images" in row.columns:
            text += IMAGE
            continue
        if kind and not is_reasoning and kind not in ("text", "input_text", "output_text"):
            raise row.error(f"message {number} holds more than text: a part of the type {kind[:40]!r}. Remove it.")
        if not kind or value is None:
            raise row.error(
                f"message {number} has content with the keys {list(fields)[:8]}. Save it as a string, or as parts "
                'with a "type" and a "text".'
            )
        if is_reasoning:
            reasoning += _text_and_reasoning(row, value, role, number)[0]
        else:
            text += _text_and_reasoning(row, value, role, number)[0]
    return text, reasoning


def _images(conversation: Any) -> Iterator[Any]:
    """Yield the files that image parts give, as they do in the formats of transformers, Qwen and OpenAI."""
    for turn in _turns(conversation):
        for part in _as_list(turn.get("content") if isinstance(turn, Mapping) else None):
            if isinstance(part, Mapping) and part.get("type") in IMAGE_KINDS:
                for image in filter(None, map(part.get, ("image", "image_url", "url", "path"))):
                    yield image.get("url", image) if isinstance(image, Mapping) else image


def _call(row: Row, call: Any, number: int) -> dict[str, Any]:
    """Return a tool call whose arguments are an object, as most templates want. OpenAI's format has a string."""
    function = as_structure(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise row.error(f"message {number} has a tool call that is not JSON with a name and arguments. Fix it.")
    plain = {"name": function["name"], "arguments": _decoded(function.get("arguments") or {})}
    return {"type": "function", "function": plain} | ({"id": call["id"]} if call.get("id") else {})


def _decoded(arguments: Any) -> Any:
    """Decode a call's arguments, however many times they were encoded as JSON."""
    value = arguments
    with suppress(ValueError):
        while isinstance(value, str) and value.lstrip().startswith('"'):
            value = json.loads(value, strict=False)
    value = as_structure(value)
    return arguments if isinstance(value, str) else value


def _turns(cell: Any) -> list[Any]:
    """Return a cell as a list of turns. OpenAI's preference files wrap the list in an object."""
    value = as_structure(cell)
    return _as_list(value.get("messages", value) if isinstance(value, Mapping) else value)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _lowered(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Lower-case the keys, and drop the None values that Arrow fills missing fields with."""
    return {str(name).strip().lower(): value for name, value in turn.items() if value is not None}
