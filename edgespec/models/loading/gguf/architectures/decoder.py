"""The sizes and parts that the families have in common, under Llama's names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.errors import ModelError
from edgespec.models.loading.gguf.architectures.metadata import Metadata
from edgespec.models.loading.gguf.architectures.sources import Config, Sources, Undo

# Far beyond any model's. They bound the work done before a size is compared with a tensor's.
_MOST_LAYERS = 512
MOST_HEADS = 1024
MOST_HEAD_WIDTH = 2048

NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_GATINGS = {"softmax": 1, "sigmoid": 2}  # a router's function, as llama.cpp numbers it


@dataclass(frozen=True)
class Heads:
    """The sizes of an attention layer."""

    queries: int
    keys: int
    width: int


@dataclass(frozen=True)
class Experts:
    """The sizes of a mixture of experts."""

    count: int
    chosen: int
    width: int


@dataclass(frozen=True)
class Block:
    """One layer. Its methods take a path within it, and a name without its `blk.N.`."""

    sources: Sources
    hidden: int
    number: int
    path: str

    @property
    def name(self) -> str:
        """What its tensors' names begin with."""
        return f"blk.{self.number}"

    def has(self, name: str) -> bool:
        """Whether the file has this tensor."""
        return f"{self.name}.{name}" in self.sources

    def either(self, *names: str) -> str:
        """Of the names that converters have given one tensor or layer, the first that the file uses."""
        return self.sources.either(*(f"{self.name}.{name}" for name in names)).removeprefix(f"{self.name}.")

    def split(self, name: str, parts: Mapping[str, int], *, interleaved: bool = False) -> None:
        """As `Sources.split`."""
        named = {f"{self.name}.{part}": rows for part, rows in parts.items()}
        self.sources.split(f"{self.name}.{name}", named, interleaved=interleaved)

    def linear(
        self,
        path: str,
        name: str,
        *shape: int,
        bias: bool = False,
        rows: np.ndarray | None = None,
        columns: np.ndarray | None = None,
    ) -> None:
        """As `Sources.linear`."""
        self.sources.linear(f"{self.path}.{path}", f"{self.name}.{name}", shape, bias=bias, rows=rows, columns=columns)

    def small(self, path: str, name: str, *shape: int, undo: Undo | None = None) -> None:
        """As `Sources.small`."""
        self.sources.small(f"{self.path}.{path}", f"{self.name}.{name}", shape, undo)

    def norms(self, names: Mapping[str, str], width: int = 0, undo: Undo | None = None) -> None:
        """RMS norms by path, as wide as the residual stream unless a `width` is given."""
        for path, name in names.items():
            self.small(f"{path}.weight", f"{name}.weight", width or self.hidden, undo=undo)

    def head_norms(self, heads: Heads, undo: Undo | None = None) -> None:
        """The norms of each query and key."""
        self.norms({"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}, heads.width, undo)

    def attention(
        self,
        heads: Heads,
        *,
        biased: str = "",
        inputs: str = "qkv",
        output: str = "o_proj",
        permuted: bool = False,
        gated: bool = False,
    ) -> None:
        """`inputs` and `biased` name projections by their letters. A `gated` query is followed by its gate.

        If `permuted`, the two numbers that RoPE turns together are neighbours, where mlx-lm has one in each half.
        """
        counts = {"q": heads.queries * (2 if gated else 1), "k": heads.keys, "v": heads.keys}
        self.split("attn_qkv", {f"attn_{letter}": count * heads.width for letter, count in counts.items()})
        for letter in inputs:
            outputs = counts[letter] * heads.width
            rows = (
                np.arange(outputs).reshape(-1, heads.width // 2, 2).mT.ravel() if permuted and letter != "v" else None
            )
            path, name = f"self_attn.{letter}_proj", f"attn_{letter}"
            self.linear(path, name, outputs, self.hidden, bias=letter in biased, rows=rows)
        name = self.either("attn_output", "attn_out")
        self.linear(f"self_attn.{output}", name, self.hidden, heads.queries * heads.width, bias="o" in biased)

    def mlp(
        self, path: str, *sizes: int, suffix: str = "", parts: Sequence[str] = _PROJECTIONS, bias: bool = False
    ) -> None:
        """A gated MLP. `sizes` is its width, after the number of experts if it is a stack."""
        (*stack, width), (gate, up, down) = sizes, parts
        self.linear(f"{path}.{gate}", f"ffn_gate{suffix}", *stack, width, self.hidden, bias=bias)
        self.linear(f"{path}.{up}", f"ffn_up{suffix}", *stack, width, self.hidden, bias=bias)
        self.linear(f"{path}.{down}", f"ffn_down{suffix}", *stack, self.hidden, width, bias=bias)

    def experts(self, router: str, path: str, sizes: Experts, *, bias: bool = False, interleaved: bool = False) -> None:
        """A router and its stacks. `interleaved` is how the rows of the gate and the up lie, where they are joined."""
        self.linear(router, "ffn_gate_inp", sizes.count, self.hidden, bias=bias)
        halves = {"ffn_gate_exps": sizes.width, "ffn_up_exps": sizes.width}
        self.split("ffn_gate_up_exps", halves, interleaved=interleaved)
        self.mlp(path, sizes.count, sizes.width, suffix="_exps", bias=bias)


class Decoder:
    """The whole model. `root` is where the text model lies in mlx-lm's module."""

    def __init__(self, sources: Sources, root: str = "") -> None:
        self._sources, self._metadata, self._root = sources, sources.metadata, root
        self.layers = _layers(sources)
        self.hidden = sources.metadata.count("embedding_length")
        self.context = sources.metadata.count("context_length", most=1 << 32)
        self.vocabulary = sources.size("token_embd.weight", -2)
        sources.metadata.ignore("vocab_size")  # which may count tokens that have no embedding

    def blocks(self) -> Iterator[Block]:
        """The layers, in order."""
        for number in range(self.layers):
            yield Block(self._sources, self.hidden, number, f"{self._root}model.layers.{number}")

    def key_heads(self, least: int = 1) -> list[int]:
        """For each layer. It is 0 in one that has no attention."""
        queries = self._metadata.count("attention.head_count", most=MOST_HEADS)
        return self._metadata.counts("attention.head_count_kv", self.layers, queries, least=least)

    def heads(self, keys: Sequence[int] | None = None, *, suffix: str = "", partial_rope: bool = False) -> Heads:
        """Of all attention layers, or of those with these `keys`, whose widths are under keys with this `suffix`."""
        metadata = self._metadata
        queries = metadata.count("attention.head_count", most=MOST_HEADS)
        counts = set(self.key_heads() if keys is None else keys) - {0}
        if len(counts) != 1:
            raise metadata.unsupported("no attention layer of one kind, or ones that differ in their number of heads")
        width = metadata.count(f"attention.key_length{suffix}", self.hidden // queries, most=MOST_HEAD_WIDTH)
        heads = Heads(queries, counts.pop(), width)
        if queries % heads.keys or width % 2:
            raise metadata.damaged(f"it cannot have {queries} query heads and {heads.keys} key heads of {width}")
        metadata.require(f"attention.value_length{suffix}", width)
        metadata.require("attention.head_dim", width)  # as Ollama repeats it
        if not partial_rope:
            metadata.require(f"rope.dimension_count{suffix}", width)
        return heads

    def require_even_split(self, heads: Heads) -> None:
        """For the families in which mlx-lm takes no `head_dim`."""
        if heads.width != self.hidden // heads.queries:
            raise self._metadata.unsupported(f"{heads.queries} heads of {heads.width} in a width of {self.hidden}")

    def experts(self, gating: str = "softmax") -> Experts:
        """The sizes of its mixtures. Not every converter states their width, so the last layer's is the default."""
        metadata = self._metadata
        count = metadata.count("expert_count")
        last = self._sources.size(f"blk.{self.layers - 1}.ffn_down_exps.weight", -1)
        for key in ("expert_weights_scale", "expert_group_count", "expert_group_used_count"):
            if metadata.get(key):
                metadata.require(key, 1)
        metadata.require("expert_gating_func", _GATINGS[gating])
        chosen = metadata.count("expert_used_count", most=count)
        return Experts(count, chosen, metadata.count("expert_feed_forward_length", last))

    def ends(self, norm: str = "norm", undo: Undo | None = None, *, tied: bool | None = None) -> Config:
        """The embedding, the last norm and the head, which is `tied` if the file has none."""
        sources, shape = self._sources, (self.vocabulary, self.hidden)
        sources.linear(f"{self._root}model.embed_tokens", "token_embd", shape)
        sources.norm(f"{self._root}model.{norm}", sources.either("output_norm", "token_embd_norm"), self.hidden, undo)
        tied = "output.weight" not in sources if tied is None else tied
        if not tied:
            sources.linear(f"{self._root}lm_head", "output", shape)
        return {"tie_word_embeddings": tied}

    def config(self, model_type: str, heads: Heads, epsilon: float | None = None) -> Config:
        """The keys that nearly every family has."""
        return {
            "model_type": model_type,
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.context,
            "num_attention_heads": heads.queries,
            "num_key_value_heads": heads.keys,
            "head_dim": heads.width,
            "rms_norm_eps": self._metadata.number("attention.layer_norm_rms_epsilon", epsilon),
        }


def layer_types(metadata: Metadata, sliding: Sequence[bool]) -> list[str]:
    """Transformers' names for them. mlx-lm needs a layer of each kind."""
    if len(set(sliding)) < 2:
        raise metadata.unsupported("only sliding layers, or none")
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _layers(sources: Sources) -> int:
    """Those of the model itself. The file may count a head for multi-token prediction among them."""
    total = sources.metadata.count("block_count", most=_MOST_LAYERS)
    layers = total - sources.metadata.count("nextn_predict_layers", 0, least=0, most=total - 1)
    if layers < total and "blk.0.attn_norm.weight" not in sources:
        raise ModelError(
            f"{sources.metadata.file} holds only a head for multi-token prediction. Name the model's file."
        )
    notice = "The head for multi-token prediction in this GGUF file is not used. Other drafters work as usual."
    sources.leave_out("mtp.", *(f"blk.{number}." for number in range(layers, total)), notice=notice)
    return layers
