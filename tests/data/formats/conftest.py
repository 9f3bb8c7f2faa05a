from collections import Counter
from pathlib import Path

import pytest

from toolkit.data.sources import load_tables
from toolkit.settings.recipe import RecipeSettings


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Saves `content` if there is any, and gives the values. The records and events stay on the function."""
    monkeypatch.chdir(tmp_path)

    def read(name, content=None, plain="table", **flags):
        if content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        read.events = Counter()
        (table,), _ = load_tables(RecipeSettings(data=name, cache_dir="cache", **flags), plain)
        read.records = list(table.read(read.events))
        read.places = [record.where for record in read.records]
        return [record.values for record in read.records]

    return read
