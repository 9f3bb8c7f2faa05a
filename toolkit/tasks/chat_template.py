"""Chat templates: rendering one, finding the replies in what it renders, and completing one that lacks something.

A reply is what the model has to write: the text that the template adds to its generation prompt, up to and including
the end-of-turn token. It is found by rendering probe messages, so generation markers are not needed.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from toolkit.base.console import note
from toolkit.base.errors import ToolkitError, first_line

Message = dict[str, Any]

REASONING = "reasoning_content"  # A message keeps its reasoning here, whichever key the data used.
REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")
IMAGE = "<image>"  # This marks an image's place in a message's text, as it does in LLaVA's and LlamaFactory's data.
TAKES_PARTS = "_toolkit_takes_parts"  # This attribute of a tokenizer says that its template is a processor's.

# The probe messages hold text that no template writes by itself.
QUESTION = "Zq1"
REPLY = "Zq2"
FOLLOW_UP = "Zq3"
CALL = {"type": "function", "id": "call00001", "function": {"name": "zq5", "arguments": {"x": "zq7"}}}
TOOL_USE: list[Message] = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "zq8", "name": "zq5", "tool_call_id": "call00001"},
]
TODAY = datetime(2025, 1, 1)  # Some templates print the date, and examples must not change overnight.
DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
OPEN_REASONING = re.compile(r"<(think\w*)>\s*\Z")
EMPTY_REASONING = re.compile(r"<think>\s*</think>\s*\Z")
INLINE_REASONING = re.compile(r"(?:\s*<think>)?(.*?)</think>", re.DOTALL)

# This is the template for a model that has none. It needs no new tokens, so an adapter can learn it.
DEFAULT_TEMPLATE = r"""{{- bos_token or '' -}}
{%- for message in messages -%}
    {{- '### ' + message.role | capitalize + '\n' + message.content -}}
    {{- (eos_token if message.role == 'assistant' else '') + '\n\n' -}}
{%- endfor -%}
{{- '### Assistant\n' if add_generation_prompt else '' -}}"""

# These two go in front of a template, and rewrite its messages as plain text.
LIST_TOOLS = r"""{%- if tools -%}
    {%- set listed = '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>\n\n' -%}
    {%- set messages = [dict(messages[0], content=listed + messages[0].content)] + messages[1:] -%}
    {%- set tools = none -%}
{%- endif -%}
{{- '' }}"""
SPELL_CALLS = r"""{%- set spelled = namespace(messages=[], parts=[]) -%}
{%- for message in messages -%}
    {%- if message.role == 'tool' -%}
        {%- set spelled.parts = spelled.parts + ['<tool_response>\n' + message.content + '\n</tool_response>'] -%}
    {%- elif message.content -%}
        {%- set spelled.parts = [message.content] -%}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
        {%- set spelled.parts = spelled.parts + ['<tool_call>\n' + call.function | tojson + '\n</tool_call>'] -%}
    {%- endfor -%}
    {%- if message.role != 'tool' or loop.last or loop.nextitem.role != 'tool' -%}
        {%- set role = 'user' if message.role == 'tool' else message.role -%}
        {%- set content = spelled.parts | join('\n') -%}
        {%- set spelled.messages = spelled.messages + [dict(role=role, content=content)] -%}
        {%- set spelled.parts = [] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = spelled.messages -%}
{{- '' }}"""


class Passage(NamedTuple):
    """A rendered text, and the span of characters that each reply and its end-of-turn token take in it."""

    text: str
    replies: list[tuple[int, int]]


class TemplateError(ToolkitError):
    """The template failed, or cannot show a conversation as it is."""


def turns(**contents: str) -> list[Message]:
    return [{"role": role, "content": content} for role, content in contents.items()]


def render(tokenizer: Any, messages: list[Message], tools: Any = None, *, prompt: bool = False, **options: Any) -> str:
    """Render the messages as text, with the generation prompt if `prompt` is set.

    A tool call's arguments are passed as JSON text if the template fails on an object, or prints it as Python does.
    """
    arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])]
    if arguments:
        with suppress(TemplateError):
            text = _apply(tokenizer, messages, tools, prompt, options)
            if not any(isinstance(given, dict) and given and str(given) in text for given in arguments):
                return text
    return _apply(tokenizer, [_with_json_arguments(message) for message in messages], tools, prompt, options)


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def _apply(tokenizer: Any, messages: list[Message], tools: Any, prompt: bool, options: dict[str, Any]) -> str:
    if vars(tokenizer).get(TAKES_PARTS):
        messages = [message | {"content": _parts(message["content"])} for message in messages]
    try:
        template = DATE.sub(lambda call: repr(TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=tools))
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=prompt, **options
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise TemplateError(f"the chat template failed: {first_line(error).rstrip('.')}.") from error


def _parts(content: str) -> list[dict[str, str]]:
    pieces = list(filter(None, re.split(f"({IMAGE})", content))) or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def complete_template(tokenizer: Any, *, tools: bool) -> None:
    """Give the tokenizer a template if it has none and, if `tools`, make its template show them."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = DEFAULT_TEMPLATE
        sample = render(tokenizer, turns(user="Hello", assistant="Hi"))
        note(f"the model has no chat template, so it gets the default one, which writes {sample!r}.")
    if not tools:
        return
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    schemas = [{"type": "function", "function": {"name": "zq5", "description": "zq6", "parameters": parameters}}]
    for addition, messages, signs, what in (
        (SPELL_CALLS, TOOL_USE, ("zq7", "zq8"), "tool calls, so they go in <tool_call> and <tool_response> tags"),
        (LIST_TOOLS, TOOL_USE[:1], ("zq6",), "a list of tools, so it goes in <tools> tags before the first message"),
    ):
        try:
            text = render(tokenizer, messages, schemas)
        except TemplateError:
            text = ""
        if not all(sign in text for sign in signs):
            if vars(tokenizer).get(TAKES_PARTS):  # The additions work on plain text only.
                raise ToolkitError("The data has tools, which the chat template cannot show. Give a --chat-template.")
            tokenizer.chat_template = addition + tokenizer.get_chat_template()
            note(f"the chat template cannot show {what}. The exported template does the same.")


class ChatTemplate:
    """Finds out what the tokenizer's template puts around a reply, or raises `TemplateError`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        asked = turns(user=QUESTION)
        answered = turns(user=QUESTION, assistant=REPLY)
        before, *afters = render(tokenizer, answered).split(REPLY)
        if len(afters) != 1:
            raise TemplateError(f"the chat template renders a reply {len(afters)} times.")
        # A template with no generation prompt still has a header, which is no part of the reply.
        prompt = render(tokenizer, asked, prompt=True)
        header = before.removeprefix(prompt) if prompt == render(tokenizer, asked) and before.startswith(prompt) else ""
        self.header = header.rstrip(" ")

        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self.special_pattern = "|".join(re.escape(token) for token in added if token.strip()) or "(?!)"
        midway = render(tokenizer, answered + turns(user=FOLLOW_UP)).partition(REPLY)[2]
        self._find_ends(afters[0], midway)
        self.closing = afters[0].removesuffix(self.trailer).rstrip() + self.endings["reply"]
        self.bos = tokenizer.bos_token if tokenizer.bos_token and before.startswith(tokenizer.bos_token) else ""
        gap = midway.partition(FOLLOW_UP)[0]
        self.user_header = (gap.partition(self.end_of_turn)[2].strip() or gap).strip().removeprefix(self.bos)
        self.reply_header = prompt.partition(QUESTION)[2].strip()

        self.reasoning_key = REASONING
        for key in reversed(REASONING_KEYS):
            with suppress(TemplateError):
                if FOLLOW_UP in render(tokenizer, [*asked, answered[1] | {key: FOLLOW_UP}]):
                    self.reasoning_key = key

    def _find_ends(self, last: str, midway: str) -> None:
        """Find the tokens that end a reply and a tool call, and the `trailer` of text that follows them.

        `last` is the text after a conversation's last reply, and `midway` the text after an earlier one. If a turn
        has no end token, the model stops by opening the next turn, and `endings` holds that opening.
        """
        self.endings = {"reply": "", "call": ""}
        found = list(re.finditer(self.special_pattern, last))
        if found:
            # Take EOS, or else the last token that also closes a reply in mid-conversation.
            always = [token for token in found if token.end() <= len(commonprefix([last, midway]))] or found[:1]
            end = next((token for token in always if token[0] == self.tokenizer.eos_token), always[-1])
            self.end_of_turn = end[0]
            self.trailer = last[end.end() :]
        else:
            self.endings["reply"] = self._opening(midway)
            self.end_of_turn = self.endings["reply"].strip()
            self.trailer = last
        if not self.end_of_turn:
            raise TemplateError(
                f"the chat template ends a reply with {last!r}, which holds no special token to stop at "
                "(--add-tokens makes one)."
            )

        self.endings["call"] = self.endings["reply"]
        self.end_of_call = self.end_of_turn
        with suppress(TemplateError):
            called = render(self.tokenizer, TOOL_USE[:2]).removesuffix(self.trailer).rstrip()
            if not found:
                self.endings["call"] = self._opening(render(self.tokenizer, TOOL_USE).removeprefix(called))
            self.end_of_call = self._last_token(called + self.endings["call"]) or self.end_of_turn

    def _opening(self, text: str) -> str:
        found = re.match(rf"\s*({self.special_pattern})", text)
        return found[0] if found else ""

    def _last_token(self, text: str) -> str:
        found = re.search(f"({self.special_pattern})$", text[-100:])
        return found[0] if found else ""

    def is_rendered(self, text: str) -> bool:
        """Return whether `text` has a user's turn as this template writes it, and begins or ends as its prompts do."""
        if not self.user_header or self.user_header not in text:
            return False
        begins = re.match(rf"\s*({self.special_pattern}|{re.escape(self.user_header.split()[0])})", text)
        return bool(begins or (self.reply_header and text.rstrip().endswith(self.reply_header)))

    def prefilled(self, messages: list[Message], tools: Any) -> str:
        """Render a conversation up to the end of its last message's text, so that the model continues that reply."""
        *earlier, last = self.shown(messages)
        if "tool_calls" in last:
            raise TemplateError("the prompt ends with a tool call, which cannot be continued (see --last-reply).")
        text = render(self.tokenizer, [*earlier, last | {"content": REPLY}], tools).rpartition(REPLY)[0]
        _require_prompts_shown(earlier, text)
        return (EMPTY_REASONING.sub("", text) if "<think>" in last["content"] else text) + last["content"]

    def shown(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their reasoning under the key that this template reads."""
        return [{self.reasoning_key if key == REASONING else key: m[key] for key in m} for m in messages]

    def passages(
        self, messages: list[Message], tools: Any, trained: list[int], *, drop_reasoning: bool
    ) -> list[Passage]:
        """Render the replies at the indices `trained`, each after exactly the prompt that generation would give it.

        That is one passage, unless the template rewrites earlier turns, as those that drop old reasoning do.
        """
        passages = []
        text = ""
        replies: list[tuple[int, int]] = []
        shown = self.shown(messages)
        for place in trained:
            reasoning = _reasoning(messages[place])
            prompt, reply = self._prompt_and_reply(shown[: place + 1], tools, reasoning)
            if not self._last_token(reply):
                raise TemplateError(f"the chat template does not end message {place + 1} with a special token.")
            _require_shown(messages[place], place, reply)
            if not drop_reasoning and not all(word in reply for word in re.findall(r"\w+", reasoning[:1000])):
                raise TemplateError(
                    f"the chat template leaves out the reasoning of message {place + 1} (--drop-reasoning allows that)."
                )
            if not prompt.startswith(text):
                passages.append(Passage(text, replies))
                replies = []
            text = prompt + reply
            replies = [*replies, (len(prompt), len(text))]
        if replies:
            _require_prompts_shown(messages[: trained[-1]], text)
            passages.append(Passage(text, replies))
        return passages

    def _prompt_and_reply(self, messages: list[Message], tools: Any, reasoning: str) -> tuple[str, str]:
        """Return the last message's prompt and reply. A reply with reasoning may need a prompt that asks for it."""
        *earlier, last = messages
        ending = self.endings["call" if "tool_calls" in last else "reply"]
        for options in [{}, {"enable_thinking": True}] if reasoning else [{}]:
            whole = render(self.tokenizer, messages, tools, **options).removesuffix(self.trailer).rstrip() + ending
            prompt = self._prompt(earlier, tools, options)
            if whole.startswith(prompt):
                return prompt, whole[len(prompt) :]

        # The generation prompt goes further than the template's own turn: it opens the reasoning, or skips it.
        plain = render(self.tokenizer, earlier + turns(assistant=REPLY), tools, **options)
        shared = re.sub(r"<[^<>]*\Z", "", commonprefix([prompt, plain, whole]))
        history = render(self.tokenizer, earlier, tools, **options).removesuffix(self.trailer)
        if len(shared) < len(history.removesuffix(self.tokenizer.eos_token).rstrip()):
            raise TemplateError(f"the chat template's generation prompt is not how it begins message {len(messages)}.")
        reply = whole[len(shared) :]
        opened = OPEN_REASONING.search(prompt)
        if opened and f"</{opened[1]}>" not in reply:
            reply = f"{reasoning}\n</{opened[1]}>\n\n{reply.lstrip()}".removeprefix("\n")
        return prompt, reply

    def _prompt(self, messages: list[Message], tools: Any, options: dict[str, Any]) -> str:
        if not messages:  # The assistant speaks first, and templates refuse an empty conversation.
            return render(self.tokenizer, turns(assistant=REPLY), tools, **options).partition(REPLY)[0].rstrip(" ")
        return render(self.tokenizer, messages, tools, prompt=True, **options) + self.header


def _reasoning(message: Message) -> str:
    inline = INLINE_REASONING.match(message["content"]) if "</think>" in message["content"] else None
    return (message.get(REASONING) or (inline[1] if inline else "")).strip()


def _require_prompts_shown(messages: list[Message], text: str) -> None:
    for place, message in enumerate(messages):
        if message["role"] in ("system", "user"):
            _require_shown(message, place, text)


def _require_shown(message: Message, place: int, text: str) -> None:
    """Refuse a dropped message. Only its last word is looked for, since templates trim, escape and move text."""
    end = message["content"].replace(IMAGE, " ").rstrip()[-1000:]
    words = re.findall(r"[A-Za-z0-9]+", end)[-1:] or end.split()[-1:]
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    if not all(part in text for part in names + words):
        raise TemplateError(f"the chat template leaves out message {place + 1} ({message['role']}), or a part of it.")
