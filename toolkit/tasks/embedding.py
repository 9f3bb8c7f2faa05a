"""Text embedding: a model's sentence-transformers settings, pairs of texts as examples, and in-batch negatives."""

import copy
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import normalizers
from torch import Tensor, nn

from toolkit.base import private
from toolkit.base.errors import ToolkitError
from toolkit.base.seeds import derive_seed
from toolkit.base.tensors import batch_to_device
from toolkit.data.columns import Columns, Row, as_structure, as_text
from toolkit.data.examples import Encoded, Encoder, Tell, decode
from toolkit.data.padding import pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.loading import DEFAULT_LENGTH, loading
from toolkit.run.export import EXTRA_FILES
from toolkit.settings.tasks import EmbedSettings
from toolkit.tasks.built_in import BuiltInObjective, Formula, tokenize_within
from toolkit.tasks.scorer import Scorer

POOLING_KEYS = {  # Every version of sentence-transformers reads these keys of the pooling modes.
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
MODULES = ["Transformer", "Pooling", "Normalize"]
ENCODER_NAMES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
HANDLED_SETTINGS = {  # These are either followed here, or change no vector.
    *("max_seq_length", "do_lower_case", "unpad_inputs", "backend", "__version__"),
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", *POOLING_KEYS.values(), "include_prompt"),
    *("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"),
}
# Any other setting in a model's files must be off, or have the value given here.
ENCODER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
MODULE_DEFAULTS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}

ANCHOR_NAMES = "anchor", "query question", "premise title prompt"
POSITIVE_NAMES = (
    "positive pos positives positive_passage positive_passages positive_text positive_document pos_doc pos_text",
    "answer answers passage document context",
    "text",
)
PAIRS = [(f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")]
PAIRS += [("sent0", "sent1"), ("source", "target")]
NEGATIVE_NAME = re.compile(
    r"(hard[ _-]?)?neg(ative)?s?([ _-]?(passage|doc|document|text|sentence)s?)?([ _-]?\d+)?", re.IGNORECASE
)
VERDICT_NAMES = "label score labels scores is_duplicate similarity relevance"
MOST_NEGATIVES = 100  # These two limits apply to each record, unless --max-negatives is given.
MOST_NEGATIVE_TOKENS = 4096
TOO_MANY_NEGATIVES = (
    f"a record's negatives share one pass, so there may be at most {MOST_NEGATIVES}, with {MOST_NEGATIVE_TOKENS:,} "
    "tokens after padding. Pass --max-negatives N to keep the first N."
)

ABSENT = 0  # This key pads an example that has fewer texts than another.
TOP_K = 10
QUERIES_AT_ONCE = 256


@dataclass
class Embedder:
    """Says how a text becomes a vector: by default, as the mean of its tokens. Several `pooling` modes are joined."""

    pooling: list[str] = field(default_factory=lambda: ["mean"])
    pools_prompt: bool = True
    normalizes: bool = False  # Training always normalises, because it compares cosines.
    lowercases: bool = False
    max_length: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None

    @staticmethod
    def load(settings: EmbedSettings, model: Any = None) -> "Embedder":
        """Read the settings of `settings.model`, or of where `model` was loaded from. Flags override them.

        A model is refused if it has a module or a setting that would give other vectors in `SentenceTransformer`.
        """
        if model is not None:
            settings = replace(settings, model=getattr(model, "name_or_path", ""))
        modules = _read(settings, "modules.json")
        if not modules:
            return Embedder(max_length=settings.max_length, prompts=_prompts(settings, {}))
        kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
        if kinds not in (MODULES, MODULES[:2]) or modules[0]["path"]:
            raise ToolkitError(
                f"--model {settings.model} has the modules {', '.join(kinds)}. Use a model with only a Transformer in "
                "its top folder, a Pooling and perhaps a Normalize."
            )
        encoders = (_read(settings, f"sentence_{name}_config.json", ENCODER_DEFAULTS) for name in ENCODER_NAMES)
        encoder: dict[str, Any] = next(filter(None, encoders), {})
        pooling, *normalize = (_read(settings, f"{part['path']}/config.json", MODULE_DEFAULTS) for part in modules[1:])
        about = _read(settings, "config_sentence_transformers.json", {"model_type": "SentenceTransformer"})
        similarity = about.get("similarity_fn_name") or "cosine"
        is_cosine = similarity == "cosine" or (similarity == "dot" and normalize and not about.get("truncate_dim"))
        if not (is_cosine or settings.cosine or settings.predict):
            raise ToolkitError(
                f"--model {settings.model} compares vectors by {similarity!r}, but training and scoring use the "
                "cosine. To change the model to the cosine, pass --cosine."
            )
        switched_on = [mode for mode, key in POOLING_KEYS.items() if pooling.get(key)]
        modes = pooling.get("pooling_mode") or switched_on or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if not POOLING_KEYS.keys() >= set(modes):
            raise ToolkitError(f"--model {settings.model} pools by {modes}, which is not supported. Use another model.")
        return Embedder(
            pooling=modes,
            pools_prompt=pooling.get("include_prompt", True),
            normalizes=bool(normalize),
            lowercases=encoder.get("do_lower_case", False),
            max_length=settings.max_length or encoder.get("max_seq_length") or _long_limit(settings),
            prompts=_prompts(settings, about),
            default_prompt_name=about.get("default_prompt_name"),
            truncate_dim=about.get("truncate_dim"),
        )

    def pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Return [texts, width] from [texts, length, width]. `mask` marks the tokens to pool, which are adjacent."""
        return torch.cat([_pool(mode, hidden.float(), mask) for mode in self.pooling], dim=1)

    def describe_in_exports(self, model: Any, max_length: int) -> None:
        """Add the files to the model's exports that `SentenceTransformer` needs to load them."""
        pooling: dict[str, Any] = {"word_embedding_dimension": model.config.get_text_config().hidden_size}
        pooling |= {key: mode in self.pooling for mode, key in POOLING_KEYS.items()}
        if len(self.pooling) > 1:
            pooling["pooling_mode"] = self.pooling  # Only this entry keeps their order.
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if self.normalizes else {})
        vars(model)[EXTRA_FILES] = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (kind, path) in enumerate(paths.items())
            ],
            "1_Pooling/config.json": pooling | {"include_prompt": self.pools_prompt},
            "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": self.lowercases},
            "config_sentence_transformers.json": {
                "prompts": self.prompts,
                "default_prompt_name": self.default_prompt_name,
                "similarity_fn_name": "cosine",
                "truncate_dim": self.truncate_dim,
            },
        }


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = mask.float()
    if mode == "cls":
        weights = weights * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = weights * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights = weights * torch.arange(1, mask.shape[1] + 1, device=mask.device)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    summed = (hidden.where(mask[..., None], 0) * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _prompts(settings: EmbedSettings, about: dict[str, Any]) -> dict[str, str]:
    """Return the model's prompts, overridden by the flags.

    Versions of sentence-transformers differ on whether a role with no prompt takes another one, so the user decides.
    """
    prompts = dict(about.get("prompts") or {})
    default = [name for name in [about.get("default_prompt_name")] if name not in ("query", "document")]
    for role, others in {"query": default, "document": ["passage", "corpus", *default]}.items():
        given = getattr(settings, f"{role}_prompt")
        other = next(filter(None, map(prompts.get, others)), None)
        if given is not None:
            prompts[role] = given
        elif other and not prompts.get(role):
            if settings.strict_prompts:
                raise ToolkitError(
                    f"--model {settings.model} has no {role} prompt, but has the prompt {other!r}. "
                    f"Pass --{role}-prompt {other!r} to use that, or --{role}-prompt '' for none."
                )
            prompts.setdefault(role, other)
    return prompts


def _long_limit(settings: EmbedSettings) -> int | None:
    """Return the length that sentence-transformers would use, if that is above the toolkit's default."""
    tokens = _read(settings, "tokenizer_config.json").get("model_max_length") or math.inf
    length = min(tokens, _read(settings, "config.json").get("max_position_embeddings") or math.inf)
    return int(length) if DEFAULT_LENGTH < length < 2**31 else None


def _read(settings: EmbedSettings, name: str, defaults: dict[str, Any] | None = None) -> Any:
    """Return the content of a model's JSON file, or {}. With `defaults`, refuse any unsupported setting."""
    if not settings.model:
        return {}
    with loading("--model", settings.model) as source:
        path = private.file_if_any(source, name, settings.revision)
        content = json.loads(Path(path).read_bytes()) if path else {}
    if defaults is None:
        return content
    for key, value in content.items():
        if key not in HANDLED_SETTINGS and value not in (None, False, {}, defaults.get(key)):
            raise ToolkitError(
                f"--model {settings.model} sets {key} to {value} in {name}, which is not supported. Use another model."
            )
    return content


class EmbeddingEncoder(Encoder):
    """Makes an example of each anchor and positive, with the record's negatives.

    `ids`, `keys` and `skipped` have an item for the anchor, the positive and each negative. Equal texts have equal
    keys, and `skipped` counts the prompt's tokens that pooling leaves out. `texts` holds the anchor and the positive.
    """

    plain = "pairs"
    settings: EmbedSettings

    def __init__(self, tokenizer: Any, settings: EmbedSettings, embedder: Embedder) -> None:
        super().__init__(tokenizer, settings)
        if any(tokenizer("a").get("token_type_ids", [])) or (embedder.lowercases and not tokenizer.is_fast):
            raise ToolkitError("The model needs token types, or lower case from a slow tokenizer. Use another --model.")
        if embedder.lowercases:  # A normaliser leaves special tokens as they are, as sentence-transformers does.
            self.tokenizer = copy.deepcopy(tokenizer)
            backend = self.tokenizer.backend_tokenizer
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.prompts = {role: embedder.prompts.get(role) or "" for role in ("query", "document")}
        self.skipped = dict.fromkeys(self.prompts, 0)
        for role, prompt in self.prompts.items():
            if prompt and not embedder.pools_prompt:
                ids = self.tokenizer.encode(prompt)
                self.skipped[role] = len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def detect(self, columns: Columns) -> Mapping[str, str | None]:
        settings = self.settings
        negatives = [columns.require("--negative-columns", name) for name in settings.negative_columns]
        negatives = negatives or _negative_columns(columns.first.values)
        verdicts = [name for name in columns.first.values if name.lower() in VERDICT_NAMES.split()]
        given = settings.anchor_column or settings.text_column
        anchor = columns.find("--anchor-column", given, *ANCHOR_NAMES, taken=[settings.positive_column])
        positive = columns.find("--positive-column", settings.positive_column, *POSITIVE_NAMES, taken=[anchor])
        if anchor is None and positive is None:
            anchor, positive = columns.named_pair([*PAIRS, ("1", "2")]) or (None, None)
        beside = [positive, *negatives, *verdicts] if positive else []
        anchor = anchor or columns.require("--anchor-column", None, beside=beside)
        positive = positive or columns.require("--positive-column", None, beside=[anchor, *negatives, *verdicts])
        matches = None if settings.matches in (None, "all", "first") else columns.find("--matches", settings.matches)
        parts = {"anchor": anchor, "positive": positive, "matches": matches}
        if negatives or settings.matches:  # A list of numbers is then a teacher's scores, not a verdict on the row.
            cells = {name: as_structure(value) for name, value in columns.first.values.items()}
            for name, cell in cells.items():
                if isinstance(cell, list) and any(isinstance(item, int | float) for item in cell):
                    parts[f"scores {name}"] = name
        return parts | {f"negative {n}": name for n, name in enumerate(negatives, 1)}

    def encode(self, row: Row, tell: Tell) -> Iterator[Encoded]:
        """Yield an example for each of the record's positives."""
        row.require("anchor")
        anchor = row.text("anchor")
        positives, negatives = self._matches(row)
        for column in self.settings.negative_columns or _negative_columns(row.record.values):  # JSON records differ.
            negatives += [text for text in _texts(row, column) if text.strip()]
        if not anchor.strip() or not positives:
            tell("records dropped because their anchor or positive is empty")
            return
        limit = self.settings.max_negatives
        if limit is not None and len(negatives) > limit:
            tell(f"lists of negatives cut to --max-negatives {limit}")
            del negatives[limit:]
        if limit is None and len(negatives) > MOST_NEGATIVES:
            raise row.error(TOO_MANY_NEGATIVES)
        negative_ids = [self._tokenize("document", text, tell) for text in negatives]
        if limit is None and len(negatives) * max(map(len, negative_ids), default=0) > MOST_NEGATIVE_TOKENS:
            raise row.error(TOO_MANY_NEGATIVES)
        anchor_ids = self._tokenize("query", anchor, tell)
        for positive in positives:
            example = {
                "ids": [anchor_ids, self._tokenize("document", positive, tell), *negative_ids],
                "keys": [derive_seed(text.strip()) or 1 for text in (anchor, positive, *negatives)],
                "texts": [anchor, positive],
                "skipped": [self.skipped["query"]] + [self.skipped["document"]] * (1 + len(negatives)),
            }
            yield Encoded(example, anchor)

    def _matches(self, row: Row) -> tuple[list[str], list[str]]:
        """Split the texts of the positive column into those that match and those that do not."""
        row.require("positive")
        texts = _texts(row, "positive")
        column = row.columns["positive"]
        chosen = self.settings.matches
        if chosen is None and len(texts) > 1 and not column.lower().startswith("pos"):
            raise row.error(
                f"some of the texts in {column!r} may not match. Pass --matches first if only the first does, "
                "--matches COLUMN if a column marks them with 1 and 0, or --matches all."
            )
        if chosen in (None, "all", "first"):
            marks = [number == 0 or chosen != "first" for number in range(len(texts))]
        else:
            marks = as_structure(row.get("matches"))
            if not isinstance(marks, list) or len(marks) != len(texts) or any(mark not in (0, 1) for mark in marks):
                raise row.error(f"{chosen!r} should have a 1 or a 0 for each text in {column!r}. See --matches.")
        marked = [(text, mark) for text, mark in zip(texts, marks, strict=True) if text.strip()]
        return [text for text, mark in marked if mark], [text for text, mark in marked if not mark]

    def detect_input(self, columns: Columns) -> Mapping[str, str | None]:
        """Return the column to embed. An anchor is embedded as a query, and any other text as a document."""
        settings = self.settings
        document = settings.positive_column or settings.text_column
        anchor = columns.find("--anchor-column", settings.anchor_column, *(() if document else ANCHOR_NAMES[:2]))
        if anchor is not None:
            return {"query": anchor}
        return {"document": columns.sole("--text-column", document, "text sentence content", *POSITIVE_NAMES)}

    def encode_input(self, row: Row, tell: Tell) -> dict[str, Any] | None:
        (role,) = row.columns
        if not row.text(role).strip():
            tell("records left out because they have no text")
            return None
        return {"ids": [self._tokenize(role, row.text(role), tell)], "skipped": [self.skipped[role]]}

    def _tokenize(self, role: str, text: str, tell: Tell) -> list[int]:
        inputs, is_cut = tokenize_within(self.tokenizer, self.max_length, {"text": self.prompts[role] + text})
        if is_cut:
            tell(f"texts cut to --max-length {self.max_length}")
        return inputs["input_ids"]

    def input_tokens(self, encoded: Encoded) -> Any:
        return encoded.example["ids"][0]

    def length(self, example: Mapping[str, Any]) -> int:
        return sum(map(len, example["ids"]))

    def show(self, example: Mapping[str, Any]) -> str:
        anchor, positive, *negatives = (decode(self.tokenizer, ids) for ids in example["ids"])
        return "\n".join([anchor, f"⟦{positive}⟧", *(f"not: {text}" for text in negatives)])


def _negative_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if NEGATIVE_NAME.fullmatch(name.strip())]


def _texts(row: Row, part: str) -> list[str]:
    """Return the cell's text, or each text of its list."""
    cell = as_structure(row.get(part))
    is_list = isinstance(cell, list) and all(item is None or isinstance(item, str) for item in cell)
    return list(map(as_text, cell)) if is_list else [row.text(part)]


def default_loss(similarities: Tensor, scale: float) -> Tensor:
    """Return each anchor's loss. `recipes/embed.py` shows the same function, with the shapes."""
    return -(scale * similarities).log_softmax(1).diagonal()


class InBatchNegatives(BuiltInObjective):
    """Each anchor has to pick its positive from all the positives and negatives of the batch (Henderson et al., 2017).

    `loss(similarities, scale)` gets the cosines of the whole batch. The examples are those of `EmbeddingEncoder`.
    `metrics` are further scores, which get 1 for each query whose nearest text is right and 0 otherwise, against 1s.
    """

    def __init__(
        self,
        tokenizer: Any,
        embedder: Embedder | None = None,
        scale: float = 20.0,
        metrics: Sequence[str] = (),
        *,
        loss: Formula = default_loss,
    ) -> None:
        self.pad_id = tokenizer.pad_token_id
        self.embedder = embedder or Embedder()
        self.scale = scale
        self.scorer = Scorer(None, metrics)
        self._formula = loss

    def check(self, model: nn.Module, data: Any) -> None:
        self._paths_to_try(model).try_unpadding()
        self.scorer.rehearse([1, 1])

    def length(self, example: Any) -> int:
        return sum(map(len, example["ids"]))

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        """Make each text a row. `rows` and `keys`, both [examples, texts], say which rows belong to each example."""
        keys = pad((example["keys"] for example in examples), ABSENT)
        rows = (keys != ABSENT).flatten().cumsum(0).view_as(keys) - 1
        return self.collate_inputs(examples) | {"keys": keys, "rows": rows}

    def collate_inputs(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([ids for example in examples for ids in example["ids"]], self.pad_id)
        skipped = torch.tensor([count for example in examples for count in example["skipped"]])
        is_real = batch["attention_mask"].bool()
        return batch | {"pooled": is_real & (is_real.cumsum(1) > skipped[:, None])}

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        keys = batch["keys"]
        pooled = self.embedder.pool(output.last_hidden_state, batch["pooled"])[:, : self.embedder.truncate_dim]
        vectors = F.normalize(pooled)[batch["rows"]] * (keys != ABSENT)[..., None]
        return Loss(self.whole_batch(self.ranking_loss, vectors, keys), predictions={"vectors": vectors, "keys": keys})

    def ranking_loss(self, vectors: Tensor, keys: Tensor) -> Tensor:
        """Return each example's loss from unit `vectors`, [examples, texts, width], and `keys`, [examples, texts]."""
        anchors = keys[:, :1]
        positives = keys[:, 1:2]
        candidates = keys[:, 1:].T.flatten()  # All the positives come first, and then the negatives.
        similarities = vectors[:, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
        # An anchor's own text, a copy of its positive and the positive of an equal anchor are not its negatives.
        excluded = (candidates == anchors) | (candidates == positives) | (candidates == ABSENT)
        excluded[:, : len(keys)] |= anchors == anchors.T
        excluded.diagonal().fill_(False)
        return self._formula(similarities.masked_fill(excluded, -torch.inf), self.scale)

    def metrics(self, scores: Scores) -> dict[str, float]:
        queries = {}
        documents: dict[int, Tensor] = {}
        relevant: dict[int, set[int]] = {}
        for vectors, keys in zip(scores.predictions["vectors"], scores.predictions["keys"], strict=True):
            anchor, *others = keys.tolist()
            queries[anchor] = vectors[0]
            documents |= {key: vector for key, vector in zip(others, vectors[1:], strict=True) if key != ABSENT}
            relevant.setdefault(anchor, set()).add(others[0])
        candidates = list(documents)
        corpus = torch.stack(list(documents.values()))
        nearest = []
        for block in torch.stack(list(queries.values())).split(QUERIES_AT_ONCE):
            nearest += (block @ corpus.T).topk(min(TOP_K + 1, len(corpus))).indices.tolist()
        rankings = ([candidates[place] for place in places] for places in nearest)
        by_query = list(map(_retrieval_scores, queries, rankings, relevant.values()))
        right = [int(found["recall_at_1"] > 0) for found in by_query]
        means = {name: fmean(found[name] for found in by_query) for name in by_query[0]}
        return means | self.scorer(right, [1] * len(right))

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        anchor, positive = example["texts"]
        vectors = prediction["vectors"]
        return {"anchor": anchor, "positive": positive, "cosine": float(vectors[0] @ vectors[1])}

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        """Return the vectors that the export gives in `SentenceTransformer`."""
        batch = batch_to_device(self.collate_inputs(examples), model.device)
        vectors = self.embedder.pool(self.model_output(model, batch).last_hidden_state, batch["pooled"])
        vectors = F.normalize(vectors) if self.embedder.normalizes else vectors
        return [{"prediction": row} for row in vectors[:, : self.embedder.truncate_dim].tolist()]


def _retrieval_scores(query: int, nearest: list[int], wanted: set[int]) -> dict[str, float]:
    """Score one query, given the keys of its `nearest` texts. A query is never its own wrong answer."""
    ranking = [key for key in nearest if key != query or query in wanted][:TOP_K]
    ranks = [rank for rank, key in enumerate(ranking, 1) if key in wanted]
    ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(wanted), TOP_K) + 1))
    scores = {f"recall_at_{depth}": sum(rank <= depth for rank in ranks) / len(wanted) for depth in (1, 5, TOP_K)}
    scores[f"mrr_at_{TOP_K}"] = 1 / ranks[0] if ranks else 0.0
    scores[f"ndcg_at_{TOP_K}"] = sum(1 / math.log2(rank + 1) for rank in ranks) / ideal
    return scores
