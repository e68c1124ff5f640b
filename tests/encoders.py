"""Tiny random embedders and rerankers, as Transformers and sentence-transformers save them. This needs no MLX."""

import json
import string
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

# A lower-case letter or a digit is one token, and anything else that is no space is unknown.
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
CLS, PAD, SEP, UNK = range(4)
LETTERS = string.ascii_lowercase + string.digits
VOCABULARY, WIDTH, INNER, POSITIONS = len(SPECIAL) + len(LETTERS), 64, 96, 300

TEXTS = ["a", "the quick brown fox", "Jumps [PAD] over", "lorem ipsum " * 15, "0123456789" * 40, "b c"]
QUERIES = ["which fox", "long question " * 20]
PROMPTS = {"prompts": {"query": "find ", "document": "this is "}, "default_prompt_name": "document"}
IDENTITY = "torch.nn.modules.linear.Identity"
EMBEDDERS = {
    "bert": {},
    "bert-cls-dense": {"pooling": {"pooling_mode_cls_token": True}, "after": ("Dense", "Normalize")},
    "bert-every-pooling": {
        "pooling": {"pooling_mode": ["lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"]},
        "after": (),
        "hidden_act": "gelu_new",
    },
    "bert-prompted": {
        "pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "include_prompt": False},
        "general": PROMPTS | {"truncate_dim": 100},
        "network": {"max_seq_length": 40, "do_lower_case": True},
        "tokenizer": {"truncation_side": "left"},
        "after": (),
    },
    "distilbert": {"family": "distilbert"},
    "xlm-roberta": {"family": "xlm-roberta"},
    "qwen3": {"family": "qwen3", "pooling": {"pooling_mode_lasttoken": True}, "general": PROMPTS},
    "mistral": {
        "family": "mistral",
        "sliding_window": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "gemma3": {"family": "gemma3_text", "sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "gemma3-as-now-saved": {
        "family": "gemma3_text",
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 200.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "qwen2": {"family": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "roberta": {"family": "xlm-roberta", "model_type": "roberta"},
}
RERANKERS = {
    "bert-reranker": {"sbert_ce_default_activation_function": IDENTITY},
    "distilbert-reranker": {"family": "distilbert", "sentence_transformers": {"activation_fn": IDENTITY}},
    "xlm-roberta-reranker": {"family": "xlm-roberta"},
    "camembert-reranker": {"family": "xlm-roberta", "model_type": "camembert"},
    "untyped-reranker": {"tokenizer": {"model_input_names": ["input_ids", "attention_mask"]}},
}

_BERT = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
_BERT += ["intermediate.dense", "output.dense", "attention.output.LayerNorm", "output.LayerNorm"]
_DISTILBERT = [f"attention.{each}_lin" for each in ("q", "k", "v", "out")]
_DISTILBERT += ["ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"]
_LAYER = [(WIDTH, WIDTH)] * 4 + [(INNER, WIDTH), (WIDTH, INNER), (WIDTH,), (WIDTH,)]
_CLASSIFIERS = {  # the class, the name of its encoder, and its two layers
    "bert": ("Bert", "bert", "bert.pooler.dense", "classifier"),
    "distilbert": ("DistilBert", "distilbert", "pre_classifier", "classifier"),
    "xlm-roberta": ("XLMRoberta", "roberta", "classifier.dense", "classifier.out_proj"),
}


def ids_of(text):
    """With the marks at its ends."""
    return [CLS, *(len(SPECIAL) + LETTERS.index(letter) for letter in text.replace(" ", "")), SEP]


def make_embedder(
    folder, family="bert", pooling=None, after=("Normalize",), general=None, network=None, tokenizer=None, **config
):
    shapes = _encoder(family) if family in _CLASSIFIERS else _decoder(family)
    _write_network(folder, family, shapes, config, tokenizer or {})
    paths = {"Transformer": "", **{each: f"{i}_{each}" for i, each in enumerate(("Pooling", *after), 1)}}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{each}"}
        for i, (each, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **pooling})
    write_json(folder / "sentence_bert_config.json", network or {})
    write_json(folder / "config_sentence_transformers.json", general or {})
    if path := paths.get("Dense"):
        dense = {"in_features": WIDTH, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
        write_json(folder / path / "config.json", dense)
        _write_weights(folder / path, _with_biases({"linear": (24, WIDTH)}))
    return folder


def make_reranker(folder, family="bert", tokenizer=None, **config):
    architecture, prefix, hidden, score = _CLASSIFIERS[family]
    shapes = {f"{prefix}.{name}": shape for name, shape in _encoder(family).items()}
    shapes |= _with_biases({hidden: (WIDTH, WIDTH), score: (1, WIDTH)})
    declared = {"architectures": [f"{architecture}ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    _write_network(folder, family, shapes, declared | config, tokenizer or {})
    return folder


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


def _encoder(family):
    stack, names = ("transformer", _DISTILBERT) if family == "distilbert" else ("encoder", _BERT)
    layers = {f"{stack}.layer.{i}.{name}": shape for i in range(2) for name, shape in zip(names, _LAYER, strict=True)}
    rows = {"word": VOCABULARY, "position": POSITIONS, "token_type": {"bert": 2, "xlm-roberta": 1}.get(family)}
    tables = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items() if count}
    return tables | _with_biases(layers | {"embeddings.LayerNorm": (WIDTH,)})


def _decoder(family):
    layer = {f"self_attn.{name}_proj": (WIDTH if name in "qo" else 32, WIDTH) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    if family in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}
    if family == "gemma3_text":
        layer |= {"pre_feedforward_layernorm": (WIDTH,), "post_feedforward_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    biased = {name: shape for name, shape in shapes.items() if name.endswith(("q_proj", "k_proj", "v_proj"))}
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | _with_biases(biased) if family == "qwen2" else weights


def _with_biases(layers):
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}


def _write_weights(folder, shapes):
    def random(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)  # whose stream never changes
        return noise * 1.2 / shape[1] ** 0.5 if len(shape) == 2 else 0.2 * noise + name.endswith("weight")

    weights = {name: random(name, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write_network(folder, family, shapes, config, tokenizer_config):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "distilbert":
        sizes = {"dim": WIDTH, "hidden_dim": INNER, "n_layers": 2, "n_heads": 2}
    elif family in _CLASSIFIERS:
        sizes |= {"type_vocab_size": 2 if family == "bert" else 1, "layer_norm_eps": 1e-5}
    else:
        sizes |= {"num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 500.0}
    common = {"model_type": family, "vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "pad_token_id": PAD}
    write_json(folder / "config.json", common | sizes | config)
    _write_weights(folder, shapes)

    tokenizer = Tokenizer(models.BPE({each: i for i, each in enumerate([*SPECIAL, *LETTERS])}, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    single = "[CLS] $A [SEP]" if family in _CLASSIFIERS else "$A [SEP]"
    pair = "[CLS] $A [SEP] [SEP] $B [SEP]" if family == "xlm-roberta" else "[CLS] $A [SEP] $B:1 [SEP]:1"
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", CLS), ("[SEP]", SEP)])
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    declared = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "sep_token": "[SEP]"}
    declared |= {"model_input_names": inputs, "model_max_length": POSITIONS - 2}
    write_json(folder / "tokenizer_config.json", declared | tokenizer_config)
