"""Calls the authors' classes for blocks.py. Where they have a training pass, it aligns the labels."""

from unittest.mock import patch

import dflash.model as zlab
import modelopt.torch.speculative as modelopt
import speculators.models as speculators
import torch
from common import LENGTH, MASK, PROMPT, VOCABULARY, Drafted
from deepspec.modeling.dspark import Gemma4DSparkModel, Qwen3DSparkModel, common as deepspec
from deepspec.modeling.dspark.gemma4 import modeling as deepspec_gemma
from specforge.modeling.draft import DSparkDraftModel
from targets import SIZES, dense
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import cross_entropy, one_hot, pad
from transformers import Gemma4TextConfig, Qwen3Config
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding

BLOCK = 4
TAPS = [1, 2]  # the outputs of these layers
LAYERS = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TRAINED_ROWS = (torch.arange(LENGTH) >= PROMPT).float()[None]

deepspec.create_block_mask = create_mask  # flex attention has no backward pass on a CPU


def block_ids(text, anchor):
    return torch.tensor([[text.tokens[anchor], *[MASK] * (BLOCK - 1)]])


def one_block(text, anchor, taps, features="target_hidden"):
    """The arguments that most backbones take."""
    return {
        "position_ids": torch.arange(anchor + BLOCK)[None],
        "noise_embedding": text.model.get_input_embeddings()(block_ids(text, anchor)),
        features: zlab.extract_context_feature(text.states, taps)[:, :anchor],
    }


def spread(scores, ids):
    """Scores for some tokens, as logits for all."""
    return torch.full((*scores.shape[:-1], VOCABULARY), -torch.inf).scatter(-1, ids.expand_as(scores), scores)


def chain(text, anchor, logits):
    """The token before each of a greedy draft's."""
    return torch.cat([text.tokens[anchor : anchor + 1], logits.argmax(-1).flatten()[:-1]])[None]


class Oracle:
    write = None

    def borrow(self, target):
        """Take what the class shares with its target."""

    def confirm(self, text):
        """Check a trained drafter in some other way."""


class ZLab(Oracle):
    def __init__(self, kind, layers, options, taps=TAPS):
        own = {"target_layer_ids": taps, "mask_token_id": MASK, "block_size": BLOCK} | options
        config = Qwen3Config(**LAYERS | layers, num_target_layers=4, dflash_config=own)
        self.model = getattr(zlab, f"{kind}DraftModel")(config)

    def __call__(self, text, anchor):
        inputs = one_block(text, anchor, self.model.target_layer_ids)
        inputs["noise_embedding"] *= self.model.config.dflash_config.get("input_embedding_scale", 1)  # as its loop does
        hidden = self.model(**inputs)[:, 1:]
        if not isinstance(self.model, zlab.DFlash2DraftModel):
            return Drafted(self.model.compute_logits(hidden, text.model.lm_head)[0])
        # The selector returns its scores only when it samples, so its sampling is made greedy.
        with patch.multiple(zlab, _sampling_probs=lambda scores, _: scores, _sample_probs=lambda q: q.argmax(-1)):
            _, ids, scores = self.model.propose(hidden, text.tokens[anchor, None], text.model.lm_head, temperature=1)
        return Drafted(spread(scores, ids)[0])

    def confirm(self, text):
        """The authors' own decoding loop must draft what we record."""
        passes = []
        with text.model.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0][0].tolist())):
            result = self.model.spec_generate(text.model, text.tokens[None, :PROMPT], LENGTH - PROMPT, [MASK])
        assert result[0].tolist() == text.tokens.tolist()
        assert passes[1][1:] == self(text, PROMPT).logits.argmax(-1).tolist()
        assert len(passes) < (LENGTH - PROMPT) / 2

    def loss(self, text):
        """The package has no training pass. Every anchor is a row of one batch, laid out as in its decoding loop."""
        anchors = torch.arange(PROMPT, LENGTH - BLOCK + 1)
        positions = anchors[:, None] + torch.arange(BLOCK)
        context = torch.arange(LENGTH).expand(len(anchors), -1)
        features = zlab.extract_context_feature(text.states, self.model.target_layer_ids)
        hidden = self.model(
            position_ids=torch.cat([context, positions], 1),
            attention_mask=pad(context < anchors[:, None], (0, BLOCK), value=True)[:, None, None],
            noise_embedding=text.model.get_input_embeddings()(torch.cat([block_ids(text, p) for p in anchors])),
            target_hidden=features.expand(len(anchors), -1, -1),
        )
        logits = self.model.compute_logits(hidden[:, 1:], text.model.lm_head)
        return cross_entropy(logits.flatten(0, 1), text.tokens[positions[:, 1:]].flatten())


class SpecForge(Oracle):
    def __init__(self, **options):
        own = {"target_layer_ids": TAPS, "mask_token_id": MASK, "projector_type": "dspark"} | options
        self.model = DSparkDraftModel(Qwen3Config(**LAYERS, num_target_layers=4, block_size=BLOCK, dflash_config=own))

    def __call__(self, text, anchor):
        """From row 0, as it is trained."""
        hidden = self.model(**one_block(text, anchor, TAPS))
        _, logits = self.model.markov_head.sample_block_tokens(
            text.model.lm_head(hidden), first_prev_token_ids=text.tokens[anchor, None], hidden_states=hidden
        )
        confidence = self.model.predict_confidence(hidden, prev_token_ids=chain(text, anchor, logits))
        return Drafted(logits[0], confidence.sigmoid()[0])


class DeepSpec(Oracle):
    def __init__(self, family, **options):
        options |= LAYERS | {"target_layer_ids": TAPS, "num_target_layers": 4, "mask_token_id": MASK}
        options |= {"block_size": BLOCK, "num_anchors": LENGTH, "layer_types": ["full_attention"] * 2}
        options |= {"confidence_head_with_markov": options["markov_rank"] > 0, "attn_implementation": "sdpa"}
        if family == "Qwen3":
            self.model = Qwen3DSparkModel(Qwen3Config(**options))
            return
        gemma = {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        config = Gemma4TextConfig(**options | gemma, hidden_size_per_layer_input=0, final_logit_softcapping=3.0)
        # The class is older than this transformers, which files sizes by layer and takes no layer type here.
        config.update(gemma | {"allow_global_per_layer_attribute_access": True})
        with patch.object(deepspec_gemma, "Gemma4TextRotaryEmbedding", lambda c, **_: Gemma4TextRotaryEmbedding(c)):
            self.model = Gemma4DSparkModel(config)
        for index, layer in enumerate(self.model.layers):
            layer.layer_scalar.fill_(0.75 + index / 2)

    def __call__(self, text, anchor):
        inputs = one_block(text, anchor, TAPS, "target_hidden_states")
        hidden = self.model._forward_backbone(
            **inputs | {"noise_embedding": self.model.embed_tokens(block_ids(text, anchor))}
        )
        _, logits = self.model.sample_draft_tokens(
            self.model.compute_logits(hidden), first_prev_token_ids=text.tokens[anchor, None], hidden_states=hidden
        )
        confidence = self.model.predict_confidence_step(hidden, prev_token_ids=chain(text, anchor, logits))
        return Drafted(logits[0], confidence.sigmoid()[0])

    def loss(self, text):
        result = self.model(text.tokens[None], deepspec.extract_context_feature(text.states, TAPS), TRAINED_ROWS)
        kept = result.eval_mask.bool()
        return cross_entropy(result.draft_logits[kept], result.target_ids[kept])


class Speculators(Oracle):
    def __init__(self, kind, layers, draft_vocab_size=VOCABULARY, **options):
        config = getattr(speculators, f"{kind}SpeculatorConfig")(
            transformer_layer_config=Qwen3Config(**LAYERS | layers, attn_implementation="eager"),
            draft_vocab_size=draft_vocab_size,
            block_size=BLOCK,
            aux_hidden_state_layer_ids=[tap + 1 for tap in TAPS],  # as its converter of z-lab checkpoints counts
            mask_token_id=MASK,
            **options,
        )
        self.model = getattr(speculators, f"{kind}DraftModel")(config)
        self.ids = torch.randperm(VOCABULARY)[:draft_vocab_size].sort().values
        self.model.load_vocab_mappings(one_hot(self.ids, VOCABULARY).any(0), self.ids - torch.arange(draft_vocab_size))

    @torch.no_grad()
    def borrow(self, target):
        self.model.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        for head in (self.model.lm_head, self.model.verifier_lm_head):
            head.weight.copy_(target.lm_head.weight[self.ids])
        self.model.verifier_norm = torch.nn.Identity()  # the last of transformers' states is normed already

    def inputs(self, text, loss_mask):
        """Padded, since the class takes no anchor from the last block."""
        states = [pad(state, (0, 0, 0, BLOCK)) for state in text.states]
        features = torch.cat([states[tap] for tap in self.model.target_layer_ids], -1)
        tokens = pad(text.tokens[None], (0, BLOCK))
        return features, tokens, pad(loss_mask, (0, BLOCK)), states[-1], torch.zeros_like(tokens)

    def __call__(self, text, anchor):
        model, first = self.model, 0 if self.model.config.sample_from_anchor else 1
        inputs = self.inputs(text, one_hot(torch.tensor([anchor]), LENGTH))
        hidden, logits = (rows[:, first:] for rows in model._backbone_forward(*inputs, max_anchors=1)[:2])
        previous, rows = text.tokens[None, anchor : anchor + 1], []
        for row in range(BLOCK - first):
            ids, scores = self.ids, logits[:, row]
            if isinstance(model, speculators.DFlash2DraftModel):
                ids, scores = model.candidate_selector.select(scores, hidden[:, row], previous[:, -1])
            if isinstance(model, speculators.DSparkDraftModel):
                bias = model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden[:, : row + 1])
                scores = scores + bias[:, -1]
            rows.append(spread(scores, ids))
            previous = torch.cat([previous, rows[-1].argmax(-1, keepdim=True)], 1)
        if not isinstance(model, speculators.DSparkDraftModel):
            return Drafted(torch.cat(rows))
        evidence = torch.cat([hidden, model.markov_head.prev_embeddings(previous[:, :-1])], -1)
        return Drafted(torch.cat(rows), model.confidence_head(evidence).sigmoid()[0])

    def loss(self, text):
        options, _ = self.model.get_trainer_kwargs(loss_fn="ce", loss_implementation="eager", max_anchors=LENGTH)
        return self.model(*self.inputs(text, TRAINED_ROWS), **options)[1]


class ModelOpt(Oracle):
    def __init__(self, layers, **options):
        head = {"hidden_size": 16, "num_layers": 2, "num_heads": 2, "mlp_ratio": 1.5, "candidate_topk": 4}
        head |= {"factor_dim": 12, "vector_eps": 1e-4, "logit_scale": 8.0}
        architecture = LAYERS | {f"lilicorr_{key}": value for key, value in head.items()} | layers
        options |= {
            "dflash_architecture_config": architecture | {"projector_type": "lilicorr", "target_layer_ids": TAPS},
            "dflash_block_size": BLOCK,
            "dflash_mask_token_id": MASK,
            "dflash_self_logit_distillation": False,
            "dflash_loss_objective": "decay",
            "dflash_lilicorr_w_ce": 1.0,
            "dflash_lilicorr_w_margin": 0.0,
            "dflash_lilicorr_w_pen": 0.0,
            "dflash_lilicorr_margin": 0.0,
        }
        self.trainer = modelopt.convert(dense(), [("dflash", options)])
        self.model = self.trainer.dflash_module
        self.write = self.trainer.get_exporter().export

    def __call__(self, text, anchor):
        states = [state[:, :anchor] for state in text.states]
        hidden = self.trainer._draft_block(text.tokens[None, anchor : anchor + 1], states)[None, :, 1:]
        logprobs, ids = text.model.lm_head(hidden).log_softmax(-1).topk(self.model.lilicorr.candidate_topk)
        start, pairs = self.model.score_lattice(
            candidate_token_ids=ids,
            candidate_log_probs=logprobs,
            pass_hidden=hidden,
            embed_tokens=text.model.get_input_embeddings(),
            target_hidden=self.trainer._target_hidden(states),
            anchor_positions=torch.tensor([[anchor]]),
        )
        start, pairs = self.model.lilicorr.compose_log_factors(start_scores=start, pair_scores=pairs)
        rows = [start[0, 0]]
        for scores in pairs[0, 0]:
            rows.append(scores[rows[-1].argmax()])
        return Drafted(spread(torch.stack(rows), ids[0, 0]))

    def loss(self, text):
        """The offline pass takes hidden states from outside, so that one drafter can learn both targets."""
        self.trainer.train().dflash_offline = True
        states = {"aux_hidden_states": self.trainer._target_hidden(text.states)}
        return self.trainer(text.tokens[None], base_model_outputs=states, loss_mask=TRAINED_ROWS).loss
