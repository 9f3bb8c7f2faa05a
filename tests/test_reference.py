"""The generated reference is current and complete."""

import re

import toolkit as tk
from scripts import reference
from toolkit.settings.fields import flag, with_flags


def test_the_reference_is_what_the_code_generates():
    stale = [path.name for path, text in reference.pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make docs`."


def test_the_reference_explains_every_public_name_and_shared_flag():
    assert sorted(re.findall(r"^### (\w+)", reference.api_page(), re.M)) == tk.__all__
    assert [name for name in tk.__all__ if getattr(tk, name).__doc__.startswith(f"{name}(")] == []
    explained = re.findall(r"^\| `(--[\w-]+).*` \| [A-Za-z]", reference.flags_page(), re.M)
    assert set(map(flag, with_flags(tk.FinetuneSettings))) <= set(explained)
