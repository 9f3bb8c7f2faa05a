"""Write docs/reference/ from the code. `make docs` runs this, and a test checks that the pages are current."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import toolkit as tk
from toolkit.cli.help import GROUPS, flag_texts, placeholder
from toolkit.settings.fields import describe, flag, without_none

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- `make docs` generates this page from the code. Do not edit it. -->"
FLAGS_INTRODUCTION = """\
Every recipe has the shared flags, and then some of its own. In Python and in a `--config` file, `--batch-size` is
`batch_size`. To turn a switch off, put `no-` before its name, as in `--no-compile`. A dagger (†) marks the flags that
`pretrain.py` lacks."""
API_INTRODUCTION = """\
These are all the public names of `import toolkit as tk`. Later releases keep them working, together with the
[flags](flags.md) and each recipe's `main` and `Settings`. The modules under `toolkit.` may change."""
# A name goes under the entry that is the longest start of its module's name.
SECTIONS = {
    "Helpers for your own loop": "accelerator loaders gradients evaluation loss resumption precision models.fsdp "
    "distributed base",
    "Runs": "run.run run.objective run reporting cli.launch",
    "Settings and commands": "settings.run settings.fields cli checkpoint settings",
    "Data": "data.pipeline data",
    "Models": "models.pretrained models",
    "Tasks": "tasks",
}


def flags_page() -> str:
    shared = flag_texts(tk.RecipeSettings)
    for_finetuning = flag_texts(tk.FinetuneSettings)
    everywhere = set(shared)
    shared = for_finetuning | shared
    parts = [NOTICE, "# Flags", FLAGS_INTRODUCTION]
    recipes = sorted(path.stem for path in (ROOT / "recipes").glob("[!_]*.py"))
    parts += ["Recipes: " + ", ".join(f"[{name}](#{name})" for name in recipes) + ".", "## Shared flags"]
    for heading, names in GROUPS.items():
        texts = {name: shared[name] + " †" * (name not in everywhere) for name in names.split() if name in shared}
        parts += [f"### {heading}", _table(tk.FinetuneSettings, texts)]
    shared = {name: shared[name] for name in " ".join(GROUPS.values()).split() if name in shared}

    parts.append("## Each recipe's flags and defaults")
    for recipe in recipes:
        module = importlib.import_module(f"recipes.{recipe}")
        texts = {name: text for name, text in flag_texts(module.Settings).items() if text != shared.get(name)}
        for name in texts.keys() & shared.keys():  # Only the default is repeated, unless the recipe rewords the help.
            texts[name] = texts[name].removeprefix(shared[name].partition(" Default: ")[0]).strip()
        parts += [f"### {recipe}", str(module.__doc__).partition("\n")[0], _table(module.Settings, texts)]
        if unused := [f"`{flag(name)}`" for name in module.Settings.UNUSED if name in shared]:
            parts.append(f"This recipe does not use {', '.join(unused)}.")
    return "\n\n".join(parts) + "\n"


def _table(cls: type, texts: dict[str, str]) -> str:
    hints = describe(cls)
    rows = ["| Flag | Meaning |", "|---|---|"]
    for name, text in texts.items():
        hint = hints[name][0]
        usage = flag(name) if without_none(hint) is bool else f"{flag(name)} {placeholder(name, hint)}"
        usage += " ..." * str(hint).startswith(("list", "tuple"))
        text = re.sub(r"(?<![\w`])--[a-z][\w-]*", r"`\g<0>`", text).replace("*", r"\*")
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", text)) + " |")
    return "\n".join(rows)


def api_page() -> str:
    by_start: dict[str, list[str]] = {start: [] for start in " ".join(SECTIONS.values()).split()}
    for name, module in tk._MODULES.items():  # noqa: SLF001
        by_start[max((start for start in by_start if module.startswith(f"toolkit.{start}")), key=len)].append(name)
    sections = {
        heading: [name for start in starts.split() for name in by_start[start]] for heading, starts in SECTIONS.items()
    }
    index = [
        f"- **{heading}:** " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        for heading, names in sections.items()
    ]
    parts = [NOTICE, "# The public API", API_INTRODUCTION, "\n".join(index)]
    for heading, names in sections.items():
        parts.append(f"## {heading}")
        for name in names:
            parts += [f"### {name}", *_entry(name, getattr(tk, name))]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name: str, item: Any) -> list[str]:
    if item is tk.PRESETS:
        return [f"The sizes that `pretrain.py` takes as `--model`, by name: {', '.join(item)}."]
    if not inspect.isclass(item):
        return [_code(_signature(f"tk.{name}", item)), _text(item)]

    public = [getattr(tk, other) for other in tk.__all__]
    base = next((cls for cls in item.__mro__[1:] if cls in public), None)
    is_made_for_you = item in (tk.Progress, tk.Scores, tk.ToolkitError)
    parts = ["" if is_made_for_you else _code(_constructor(name, item)), _text(item)]
    if base:
        parts.append(f"It is a subclass of [`{base.__name__}`](#{base.__name__.lower()}).")
    # The members of a public base class are described there, and so are overrides that add no docstring.
    own = [
        cls for cls in item.__mro__ if cls.__module__.startswith("toolkit.") and not (base and issubclass(base, cls))
    ]
    members = {key: member for cls in reversed(own) for key, member in vars(cls).items()}
    for key, member in members.items():
        if key.startswith("_") and key not in ("__call__", "__iter__"):
            continue
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        function = getattr(function, "func", function)  # This unwraps a cached property.
        if inspect.isfunction(function) and function.__doc__:
            is_attribute = not callable(getattr(item, key))
            title = f"{name}.{key}" if is_attribute else _signature(f"{name}.{key}", function, width=1000)
            parts.append(f"- `{title}`\n\n{textwrap.indent(_text(function), '  ')}")
    return parts


def _constructor(name: str, cls: Any) -> str:
    if issubclass(cls, tk.Settings):
        return f"tk.{name}(**settings)"
    if issubclass(cls, tuple) or hasattr(cls, "__dataclass_fields__"):
        fields = [ast.unparse(node) for node in _source(cls).body if isinstance(node, ast.AnnAssign)]
        return _call(f"tk.{name}", fields, "")
    return _signature(f"tk.{name}", cls.__init__)


def _signature(name: str, function: Any, width: int = 100) -> str:
    """Return the signature as the source spells it, which no library's version can change."""
    node = _source(function)
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).replace("=", " = ")
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if any("contextmanager" in ast.unparse(decorator) for decorator in node.decorator_list):
        name, result = f"with {name}", ": ..."
    return _call(name, re.split(r", (?=\*|/|\w+: )", arguments), result, width)


def _call(name: str, arguments: list[str], result: str, width: int = 100) -> str:
    line = f"{name}({', '.join(arguments)}){result}"
    return line if len(line) <= width else f"{name}(\n" + "".join(f"    {item},\n" for item in arguments) + f"){result}"


def _source(item: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def _code(text: str) -> str:
    return f"```py\n{text}\n```"


def _text(item: Any) -> str:
    """Return the docstring as Markdown, in which a line such as `sums: ...` becomes an item of a list."""
    return re.sub(r"^(\w+): ", r"- `\1`: ", inspect.cleandoc(item.__doc__), flags=re.MULTILINE)


def pages() -> dict[Path, str]:
    return {ROOT / "docs/reference/flags.md": flags_page(), ROOT / "docs/reference/api.md": api_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
