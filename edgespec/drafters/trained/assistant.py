"""Gemma 4's assistant. It attends to the target's keys and values, and so has no cache of its own."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from edgespec.drafters.protocol import Context, DraftState, DraftWriter
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.drafter import TrainedDrafter
from edgespec.drafters.trained.weights import Tensors
from edgespec.models.model import Model
from edgespec.models.protocols import FINAL

KeysAndValues = tuple[mx.array, mx.array]


def is_assistant(config: Config) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


class OrderedHead(nn.Module):
    """Splits the vocabulary into equal clusters, so that only the likeliest clusters' tokens need be scored."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        vocabulary, self.clusters = config.count("vocab_size"), config.count("num_centroids", 2048)
        self.chosen = config.count("centroid_intermediate_top_k", 32)
        if vocabulary % self.clusters or self.chosen > self.clusters:
            config.invalid("num_centroids must divide vocab_size and be at least centroid_intermediate_top_k")
        self.centroids = nn.Linear(config.count("hidden_size"), self.clusters, bias=False)
        self.token_ordering = mx.zeros(vocabulary, mx.int32)

    def __call__(self, hidden: mx.array) -> mx.array:
        """The candidates' ids, for one row."""
        best = mx.argpartition(-self.centroids(hidden)[0], self.chosen - 1)[: self.chosen]
        return self.token_ordering.reshape(self.clusters, -1)[best].reshape(-1).astype(mx.int32)


class Assistant(TrainedDrafter):
    name = "assistant"

    def __init__(self, config: Config, target: Model) -> None:
        super().__init__(config, target)
        if not str(target.config.get("model_type")).startswith("gemma4"):
            config.misfit(target, "it reads the cache of a Gemma 4 model")
        config.check_width(config.count("backbone_hidden_size", 1536), target)
        self.taps = (FINAL,)
        self.dtype = self.target_dtype  # that of the keys and values
        all_shared = {"num_kv_shared_layers": config.count("num_hidden_layers"), "hidden_size_per_layer_input": 0}
        args = gemma4_text.ModelArgs.from_dict({**config.layer_section, **all_shared})
        theirs = gemma4_text.ModelArgs.from_dict(target.config)
        # For each type of layer, the target's last that has keys and values of its own.
        cached = theirs.layer_types[: theirs.num_hidden_layers - theirs.num_kv_shared_layers]
        self.sources = tuple({kind: index for index, kind in enumerate(cached)}.items())
        if _attention(args) != _attention(theirs) or not set(args.layer_types) <= set(cached):
            config.misfit(target, "its attention does not match the target's cache")

        self.pre_projection = nn.Linear(2 * target.hidden_size, args.hidden_size, bias=False)
        self.layers = [gemma4_text.DecoderLayer(args, index) for index in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.post_projection = nn.Linear(args.hidden_size, target.hidden_size, bias=False)
        self.output = nn.Embedding(self.vocabulary, args.hidden_size)
        self.masked_embedding = OrderedHead(config) if config.get("use_ordered_embeddings") else None

    def adopt(self, tensors: Tensors) -> Tensors:
        """The assistant's embedding serves only as its head: tokens are embedded by the target's."""
        head = "lm_head." if "lm_head.weight" in tensors else "embed_tokens."
        renamed = {name.removeprefix("model.").replace(head, "output."): tensor for name, tensor in tensors.items()}
        order = renamed.get("masked_embedding.token_ordering")
        if order is not None and not mx.all((order >= 0) & (order < self.vocabulary)):
            self.config.misfit(self.target, "its token_ordering holds ids outside the vocabulary")
        return {name: tensor for name, tensor in renamed.items() if not name.startswith("embed_tokens.")}

    def begin(self) -> "AssistantState":
        return AssistantState(self)

    def step(self, hidden: mx.array, token: mx.array, shared: dict[str, KeysAndValues], position: int) -> mx.array:
        embedded = self.target.embed(token) * self.target.hidden_size**0.5
        x = self.pre_projection(mx.concatenate([embedded, hidden], axis=-1))[None]
        for layer in self.layers:
            x, _, _ = layer(x, shared_kv=shared[layer.layer_type], offset=position)
        return self.norm(x[0])

    def logits(self, output: mx.array) -> tuple[mx.array, mx.array | None]:
        """The logits, and their tokens if those are not the whole vocabulary."""
        if self.masked_embedding is None:
            return self.output.as_linear(output), None
        ids = self.masked_embedding(output)
        return output @ self.output(ids).T, ids


class AssistantState(DraftState):
    """There is nothing to keep from one round to the next."""

    def __init__(self, drafter: Assistant) -> None:
        self.drafter = drafter

    def propose(self, context: Context, draft: DraftWriter) -> None:
        anchor = len(context.tokens) - 1
        if not context.features.start < context.features.end == context.cache.length == anchor:
            return
        shared = {kind: context.cache.attended(index) for kind, index in self.drafter.sources}
        hidden, token = context.features.since(anchor - 1), mx.array([context.tokens[anchor]])
        with self.drafter.target.backend.ops():
            while draft.room:
                output = self.drafter.step(hidden, token, shared, anchor)  # every step has the anchor's position
                token = draft.draw(*self.drafter.logits(output))
                hidden = self.drafter.post_projection(output)


def _attention(args: gemma4_text.ModelArgs) -> tuple[int | None, ...]:
    return args.head_dim, args.global_head_dim, args.num_key_value_heads
