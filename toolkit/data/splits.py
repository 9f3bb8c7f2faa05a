"""Which sources are trained on and which are scored, for every recipe."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from toolkit.base import private
from toolkit.base.console import note, say
from toolkit.base.errors import ToolkitError
from toolkit.data.cache import cache_root
from toolkit.data.compression import DESCRIPTIONS, format_suffix
from toolkit.data.formats.arrow import is_dataset, is_stream
from toolkit.data.formats.rows import RECORD_SUFFIXES, is_spreadsheet
from toolkit.data.formats.workbook import Sheet, sheet_to_score
from toolkit.data.sources import Named, Source, locate, some_names, standard_library
from toolkit.data.split_names import split_of, without_split
from toolkit.settings.fields import InMemory
from toolkit.settings.recipe import RecipeSettings

T = TypeVar("T")
VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
LEAKED = "examples left out of training because their input is also scored"


def find_splits(
    settings: RecipeSettings, specs: list[str], *, tables: bool, streaming: bool = False
) -> tuple[list[Named], list[list[Named]]]:
    """The sources that `specs`, of `--data`, give to train on, and the sources of each set to score, if any.

    With no `eval_data`, a folder or data set supplies its own evaluation split. `tables` is false for documents.
    """
    predicts = bool(getattr(settings, "predict", None))  # Every record that --predict names gets a prediction.
    has_splits = (tables or settings.folders_have_splits) and not predicts

    def find(spec: str, evaluation: bool) -> tuple[list[Named], list[Named]]:
        """The sources that `spec` names for this use, and those that it offers for evaluation beside them."""
        found = locate(spec, tables=tables, streaming=streaming, cache=cache_root(settings.cache_dir))
        if isinstance(found, dict):
            wanted = [*VALIDATION_SPLITS, "test"] if evaluation else ["train"]
            if predicts:
                wanted = list(found) if len(found) == 1 else []
            own = [(f"{spec}@{split}", found[split]) for split in VALIDATION_SPLITS if split in found]
            return [(spec, _pick_split(spec, found, wanted))], own[:1]
        folder = Path(os.path.expanduser(spec))
        is_folder = has_splits and isinstance(found[0], Path) and os.path.isdir(folder)
        splits = by_split(folder, found) if is_folder and (tables or _is_split_corpus(folder, found)) else {}
        if not splits:
            return [(spec, source) for source in found], []
        scored = splits.get("validation") or splits.get("test") or []
        chosen = scored if evaluation else splits["train"]
        if not chosen:
            raise ToolkitError(f"--eval-data {spec} has training files, and no validation or test file. Name the file.")
        if len(chosen) < len(found):
            use = "scoring" if evaluation else "training"
            say(f"{spec}: its files are named by split, so {use} is on {some_names([f.name for f in chosen])} alone.")
        return [(spec, file) for file in chosen], [(spec, file) for file in scored]

    scored = [[(spec, _part(source, predicts)) for _, source in find(spec, True)[0]] for spec in settings.eval_data]
    train = [] if specs or tables else [("", path) for path in standard_library()]
    for spec in specs:
        found, own = find(spec, False)
        train += found
        if own and has_splits and not settings.eval_data:
            names = some_names([Path(source_name(item)).name for item in own])
            say(f"{spec}: scoring on {names} (--eval-data overrides that).")
            scored.append(own)
    excluded = {_identity(source) for found in scored for _, source in found}
    kept = [(spec, source) for spec, source in train if _identity(source) not in excluded]
    if not settings.eval_only and not settings.allow_overlap:
        if train and not kept:
            raise nothing_left("--data")
        _refuse_trained_tests(kept, ["test"] if settings.eval_data else ["test", "validation"])
    if not settings.eval_only and 0 < len(kept) < len(train):
        note(f"files left out of training because --eval-data names them: {len(train) - len(kept)}.")
    return kept if kept or settings.eval_only else train, scored


def sets_to_score(settings: RecipeSettings, by_source: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """The sets of `--eval-data` by name. Without that flag, each weighted source's own set has the source's name."""
    return {
        name if settings.eval_data else source or name: found
        for source, sets in by_source.items()
        for name, found in sets.items()
    }


def nothing_left(name: str) -> ToolkitError:
    return ToolkitError(
        f"Every input of {name} is also in the evaluation data, so nothing is left to train on. Give other "
        "--eval-data, or none to hold a part out. To overfit on purpose, add --allow-overlap."
    )


def source_name(item: Named) -> str:
    return str(item[1] if isinstance(item[1], Path) else item[0])


def _part(source: Source, predicts: bool) -> Source:
    return sheet_to_score(source, predicts) if isinstance(source, Path) and is_spreadsheet(source) else source


def _split_and_name(folder: Path, file: Path) -> tuple[str | None, str]:
    """The split that a path tells, and what is left of the name that tells it: see `without_split`."""
    parts = file.relative_to(folder).parts if folder in file.parents else (file.name,)
    return next(((split_of(part), without_split(part)) for part in parts if split_of(part)), (None, ""))


def _is_data(file: Path) -> bool:
    return format_suffix(file) in (".txt", *RECORD_SUFFIXES)


def _is_split_corpus(folder: Path, files: list[Path]) -> bool:
    """Whether a folder of documents is laid out by split, since the name of a story or a module may hold any word.

    A training file and an evaluation file must be named alike. Most files must tell a split or, if they are not of a
    data format, all of them.
    """
    files = [file for file in files if file.stem.lower() not in DESCRIPTIONS]
    told = {file: pair for file in files if (pair := _split_and_name(folder, file))[0]}
    pairs = set(told.values())
    is_paired = any(split != "train" and ("train", name) in pairs for split, name in pairs)
    return is_paired and (len(told) == len(files) or 2 * sum(map(_is_data, told)) > len(files))


def _refuse_trained_tests(train: list[Named], splits: list[str]) -> None:
    """Refuse a file of one of `splits` beside a training file that is named alike, or a `test.csv` beside any other."""
    files = [(Path(os.path.expanduser(spec)), file) for spec, file in train if spec and isinstance(file, Path)]
    told = {file: _split_and_name(folder, file) for folder, file in files}
    trained = {name for split, name in told.values() if split == "train"}
    has_others = any(split not in ("test", "validation") for split, _ in told.values())
    is_listed = {file for folder, file in files if folder == file}
    tests = [
        str(file)
        for file, (split, name) in told.items()
        if split in splits
        and (_is_data(file) or file in is_listed)
        and (name in trained or (has_others and "." + name.partition(" ")[0] in RECORD_SUFFIXES))
    ]
    if tests:
        raise ToolkitError(
            f"--data has files named for validation or testing beside others: {some_names(tests)}. Name only the "
            "training files, and give these as --eval-data. To train on all of them, add --allow-overlap."
        )


def _identity(source: Source) -> object:
    if isinstance(source, Path):
        return source.resolve()
    if isinstance(source, Sheet):
        return source.path.resolve(), source.title
    return private.dataset_fingerprint(source) if is_dataset(source) and not is_stream(source) else id(source)


def _pick_split(spec: str, splits: Mapping[str, Source], wanted: list[str]) -> Source:
    for name in wanted:
        if name in splits:
            return splits[name]
    first = next(iter(splits))
    example = f"data[{first!r}]" if isinstance(spec, InMemory) else f"{spec}@{first}"
    raise ToolkitError(f"{spec} has the splits {', '.join(splits)}. Name one, as in {example}.")


def by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A folder's files by the split that their paths tell, without those that tell none. Empty if it has no splits."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        if split := _split_and_name(folder, file)[0]:
            splits.setdefault(split, []).append(file)
    # One story called night_train.txt does not make a split.
    named = any(re.match(r"train(ing)?\b", str(file.relative_to(folder)), re.I) for file in splits.get("train", []))
    return splits if named or ("train" in splits and len(splits) > 1) else {}
