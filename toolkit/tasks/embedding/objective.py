"""Contrastive training with in-batch negatives (Henderson et al., 2017)."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.base.transfers import batch_to_device
from toolkit.data.padding import pad, padded_inputs
from toolkit.loss import Loss, Scores
from toolkit.models.fast.paths import FastPaths
from toolkit.tasks.built_in import BuiltInObjective
from toolkit.tasks.embedding.embedder import Embedder
from toolkit.tasks.scorer import Scorer

ABSENT = 0  # the key where an example has fewer texts than another
DEPTH = 10
QUERIES_AT_ONCE = 256


class InBatchNegatives(BuiltInObjective):
    """Each anchor has to pick its positive from all the positives and negatives of the whole batch.

    That is the cross-entropy over `scale` times the cosines. Examples are those of `EmbeddingEncoder`.
    `metrics` are further `evaluate` modules, which get 1 for each query whose nearest text is right, against all 1s.
    """

    def __init__(
        self, tokenizer: Any, embedder: Embedder | None = None, scale: float = 20.0, metrics: Sequence[str] = ()
    ) -> None:
        self.scorer = Scorer(None, metrics)
        self.pad_id = tokenizer.pad_token_id
        self.embedder = embedder or Embedder()
        self.scale = scale

    def length(self, example: Any) -> int:
        return sum(map(len, example["ids"]))

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        """The model gets every text as a row. `rows` and `keys`, [examples, texts], say whose they are."""
        keys = pad((example["keys"] for example in examples), ABSENT)
        rows = (keys != ABSENT).flatten().cumsum(0).view_as(keys) - 1
        return self._texts(examples) | {"keys": keys, "rows": rows}

    def _texts(self, examples: list[Any]) -> dict[str, Tensor]:
        batch = padded_inputs([ids for example in examples for ids in example["ids"]], self.pad_id)
        skipped = torch.tensor([count for example in examples for count in example["skipped"]])
        return batch | {"pooled": batch["attention_mask"].cumsum(1) > skipped[:, None]}

    def _pool(self, batch: Mapping[str, Tensor], output: Any) -> Tensor:
        return self.embedder.pool(output.last_hidden_state, batch["pooled"] & batch["attention_mask"].bool())

    def predict(self, model: Any, examples: list[Any]) -> list[dict[str, Any]]:
        """Return the vectors that the export gives in `SentenceTransformer`."""
        batch = batch_to_device(self._texts(examples), model.device)
        vectors = self._pool(batch, self.model_output(model, batch))
        vectors = F.normalize(vectors) if self.embedder.normalizes else vectors
        return [{"prediction": row} for row in vectors[:, : self.embedder.truncate_dim].tolist()]

    def model_output(self, model: Any, batch: Mapping[str, Tensor], **options: Any) -> Any:
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options)

    def _fast_loss(self, model: Any, batch: Mapping[str, Tensor], fast_paths: FastPaths) -> Loss:
        output = fast_paths.call_encoder(model, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return self.loss_from_output(model, batch, output)

    def loss_from_output(self, model: Any, batch: Mapping[str, Tensor], output: Any) -> Loss:
        keys = batch["keys"]
        pooled = self._pool(batch, output)[:, : self.embedder.truncate_dim]
        vectors = F.normalize(pooled)[batch["rows"]] * (keys != ABSENT)[..., None]
        return Loss(self.whole_batch(self.ranking_loss, vectors, keys), predictions={"vectors": vectors, "keys": keys})

    def ranking_loss(self, vectors: Tensor, keys: Tensor) -> Tensor:
        """Of each example, from unit `vectors`, [examples, texts, width], whose first two are anchor and positive."""
        count = len(keys)
        candidates = keys[:, 1:].T.flatten()  # all the positives, and then the negatives
        logits = self.scale * vectors[:, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
        # No negative of an anchor: the text of its positive, its own text, and the positive of an equal anchor.
        excluded = (candidates == keys[:, 1:2]) | (candidates == keys[:, :1]) | (candidates == ABSENT)
        excluded[:, :count] |= keys[:, 0] == keys[:, :1]
        own = torch.arange(count, device=keys.device)
        excluded &= own[:, None] != torch.arange(len(candidates), device=keys.device)
        return F.cross_entropy(logits.masked_fill(excluded, -torch.inf), own, reduction="none")

    def metrics(self, scores: Scores) -> dict[str, float]:
        queries = {}
        documents: dict[int, Tensor] = {}
        relevant: dict[int, set[int]] = {}
        for vectors, keys in zip(scores.predictions["vectors"], scores.predictions["keys"], strict=True):
            anchor, *others = keys.tolist()
            queries[anchor] = vectors[0]
            documents |= {key: vector for key, vector in zip(others, vectors[1:], strict=True) if key != ABSENT}
            relevant.setdefault(anchor, set()).add(others[0])
        by_query = retrieval_scores(queries, documents, relevant)
        right = [int(found["recall_at_1"] > 0) for found in by_query]
        means = {name: fmean(found[name] for found in by_query) for name in by_query[0]}
        return means | self.scorer(right, [1] * len(right))

    def describe(self, example: Any, prediction: Any) -> dict[str, Any]:
        anchor, positive = example["texts"]
        vectors = prediction["vectors"]
        return {"anchor": anchor, "positive": positive, "cosine": float(vectors[0] @ vectors[1])}

    def check(self, model: nn.Module, data: Any) -> None:
        self._paths_to_try(model).try_unpadding()
        self.scorer.rehearse([1, 1])


def retrieval_scores(
    queries: Mapping[int, Tensor], documents: Mapping[int, Tensor], relevant: Mapping[int, set[int]]
) -> list[dict[str, float]]:
    """Score each query. Vectors and relevant documents are given by key. A query is not its own wrong answer."""
    keys = list(documents)
    corpus = torch.stack(list(documents.values()))
    nearest = []
    for block in torch.stack(list(queries.values())).split(QUERIES_AT_ONCE):
        nearest += (block @ corpus.T).topk(min(DEPTH + 1, len(keys))).indices.tolist()
    scores = []
    for query, places in zip(queries, nearest, strict=True):
        wanted = relevant[query]
        ranking = [keys[place] for place in places if keys[place] != query or query in wanted][:DEPTH]
        ranks = [rank for rank, key in enumerate(ranking, 1) if key in wanted]
        ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(wanted), DEPTH) + 1))
        found = {f"recall_at_{depth}": sum(rank <= depth for rank in ranks) / len(wanted) for depth in (1, 5, DEPTH)}
        found[f"mrr_at_{DEPTH}"] = 1 / ranks[0] if ranks else 0.0
        found[f"ndcg_at_{DEPTH}"] = sum(1 / math.log2(rank + 1) for rank in ranks) / ideal
        scores.append(found)
    return scores
