"""The usual ways of writing a conversation down, as the messages that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from toolkit.data.columns import Row, as_structure, as_text

Message = dict[str, Any]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
REASONING = "reasoning_content"  # where a message keeps it, whichever of these the data had
REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")
TEXT_KEYS = ("content", "value", "text")
# A reply is left out of the loss where one of these is 0 or false; or, of the second kind, true.
WEIGHT_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "step_loss_mask")
MASKED_KEYS = ("masked", "ignore")
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


def is_conversation(value: Any) -> bool:
    turns = _turns(value)
    return bool(turns) and isinstance(turns[0], Mapping) and bool({"role", "from"} & _lowered(turns[0]).keys())


def messages_of(row: Row, part: str, role: str = "user") -> list[Message]:
    """A cell's messages, in the OpenAI or the ShareGPT manner. Plain text is one message from `role`."""
    if row.get(part) != [] and not is_conversation(row.get(part)):
        return [{"role": role, "content": row.text(part)}] if row.text(part).strip() else []
    return [_message(row, turn, number) for number, turn in enumerate(_turns(row.get(part)), 1)]


def prompt_of(row: Row, part: str) -> list[Message]:
    """A cell's messages, with the `system`, `history` and `input` that Alpaca and ShareGPT keep in other columns."""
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
    """No schema has them. They are other tools' names, which a table's columns once forced on every tool."""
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
    for key in filter(given.get, MEDIA_KEYS):
        raise row.error(f"message {number} holds more than text: it has {key!r}. Remove it.")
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


def _call(row: Row, call: Any, number: int) -> dict[str, Any]:
    """Most templates want a call's arguments as an object, where the OpenAI format has a string."""
    function = as_structure(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise row.error(f"message {number} has a tool call that is not JSON with a name and arguments. Fix it.")
    plain = {"name": function["name"], "arguments": _decoded(function.get("arguments") or {})}
    return {"type": "function", "function": plain} | ({"id": call["id"]} if call.get("id") else {})


def _decoded(arguments: Any) -> Any:
    """However many times they were encoded as JSON."""
    value = arguments
    with suppress(ValueError):
        while isinstance(value, str) and value.lstrip().startswith('"'):
            value = json.loads(value, strict=False)
    value = as_structure(value)
    return arguments if isinstance(value, str) else value


def _turns(cell: Any) -> list[Any]:
    """OpenAI's preference files wrap a prompt's messages in an object."""
    value = as_structure(cell)
    return _as_list(value.get("messages", value) if isinstance(value, Mapping) else value)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _lowered(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every message every field, with None where it had none."""
    return {str(name).strip().lower(): value for name, value in turn.items() if value is not None}
