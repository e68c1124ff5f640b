"""Makes the EAGLE-3 fixtures, and `deep`, a target with layers enough for the default taps.

Needs transformers 5.15.0, specforge 0.2.0, speculators 0.9.0, and the packages `eagle` of SafeAILab/EAGLE (cb7e084)
and `deepspec` of deepseek-ai/DeepSpec (afdfa7c). Set TORCHDYNAMO_DISABLE=1.
"""

import json

import targets
import torch
from common import (
    HIDDEN,
    LENGTH,
    VOCABULARY,
    Drafted,
    randomize,
    randomize_target,
    read_texts,
    rounded,
    save_checkpoint,
    save_logits,
    save_predictions,
    save_target,
    train,
)
from deepspec.modeling.eagle3 import Qwen3Eagle3Model
from deepspec.modeling.eagle3.common import extract_eagle3_context_feature
from eagle.model.cnets import Model as AuthorsModel
from eagle.model.configs import EConfig
from specforge.modeling.draft import LlamaForCausalLMEagle3
from speculators.models import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.eagle3.data import shift_batch
from steps import STEPS, draft, widened
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

REDUCED = 56
LAYER = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,  # less than the texts' length, as in published drafters
    "rope_theta": 500.0,  # not the target's
}


def side_by_side(text, layers):
    return torch.cat([text.states[layer] for layer in layers], -1)


@torch.no_grad()
def prepare(model, text, features=None):
    """Random weights. The projection is scaled down to the features, which would drown the layer's own output."""
    randomize(model)
    if features is not None:
        model.fc.weight /= features[0].std(0).view(-1, HIDDEN).mean(1).repeat_interleave(HIDDEN)
    if model.embed_tokens.weight.shape[1] == HIDDEN:
        model.embed_tokens.weight.copy_(text.model.get_input_embeddings().weight)
    if model.lm_head.out_features == REDUCED:
        ids = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))[:REDUCED].sort().values
        model.d2t.copy_(ids - torch.arange(REDUCED))
        model.t2d.copy_(torch.isin(torch.arange(VOCABULARY), ids))
    return rounded(model)


def authors(text):
    """A pytorch_model.bin with no embedding, and a config with no taps."""
    raw = LAYER | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "draft_vocab_size": REDUCED}
    config = EConfig(**raw)
    config.rope_scaling, config.rope_theta = None, raw["rope_theta"]  # transformers 5 moves both out of its sight
    depth = len(text.states) - 1
    features = side_by_side(text, (2, depth // 2, depth - 3))
    model = prepare(AuthorsModel(config), text, features)

    def run(hidden, tokens):
        outputs = model(hidden, tokens)
        return outputs, widened(model.lm_head(model.norm(outputs)), model.d2t)

    def write(folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(raw, indent=1) + "\n")

    folder = save_checkpoint("eagle3-authors", model, write)
    tensors = {name: tensor for name, tensor in model.half().state_dict().items() if "embed_tokens" not in name}
    torch.save(tensors, folder / "pytorch_model.bin")
    model.float().midlayer.self_attn._init_rope()  # its tables were rounded too
    save_logits(folder, text, lambda text, at: draft(model.fc(features[:, :at]), text.tokens[None, 1 : at + 1], run))


def specforge(name, text, **options):
    layers = [1, 2, 5]  # SpecForge captures these layers' outputs
    features = side_by_side(text, [layer + 1 for layer in layers])
    eagle_config = {"eagle_aux_hidden_state_layer_ids": layers}
    config = LlamaConfig(**LAYER | options, draft_vocab_size=REDUCED, eagle_config=eagle_config)
    config.max_position_embeddings = LENGTH
    model = prepare(LlamaForCausalLMEagle3(config), text, None if "fc_norm" in options else features)

    def run(hidden, tokens):
        outputs = model.backbone(model.embed_input_ids(tokens), hidden, None, None, torch.arange(tokens.shape[1])[None])
        return outputs, widened(model.compute_logits(outputs), model.d2t)

    def oracle(text, anchor):
        return draft(model.project_hidden_states(features[:, :anchor]), text.tokens[None, 1 : anchor + 1], run)

    save_logits(save_checkpoint(name, model), text, oracle)


def deepspec(text):
    layers = [0, 1, 3, 4, 6]
    options = {"num_hidden_layers": 2, "head_dim": 16, "target_layer_ids": layers}
    config = Qwen3Config(**LAYER | options, ttt_length=STEPS, step_loss_decay=1.0)
    features = extract_eagle3_context_feature(text.states, layers)
    model = prepare(Qwen3Eagle3Model(config), text, features)

    def run(hidden, tokens):
        outputs = model(hidden, tokens)
        return outputs, model.compute_logits(outputs)

    def oracle(text, anchor):
        return draft(model.project_hidden_states(features[:, :anchor]), text.tokens[None, 1 : anchor + 1], run)

    save_logits(save_checkpoint("eagle3-deepspec", model), text, oracle)


class Speculator:
    """The class's own training pass, after its own `shift_batch`, gives every step's logits for every row."""

    def __init__(self, text, layer, **options):
        layer._attn_implementation = "eager"
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=layer, eagle_aux_hidden_state_layer_ids=[1, 3, 2], **options
        )
        scaled = config.norm_before_fc or config.fc_norm
        features = None if scaled else side_by_side(text, config.eagle_aux_hidden_state_layer_ids)
        self.model = prepare(Eagle3DraftModel(config), text, features)

    def features(self, text):
        return side_by_side(text, self.model.target_layer_ids)[0]

    def logits(self, features, tokens, steps=STEPS):
        """[steps, rows, VOCABULARY]. Row t of step s predicts token t + s + 2."""
        unused = dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "lengths"), tokens)
        batch = shift_batch(
            {"input_ids": tokens, "hidden_states": features, "position_ids": torch.arange(len(tokens)), **unused}
        )
        inputs = {key: batch[key][None] for key in ("input_ids", "hidden_states", "position_ids")}
        seen = []
        with self.model.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits[0])):
            self.model(**inputs, document_ids=torch.zeros_like(inputs["input_ids"]), ttt_steps=steps)
        return widened(torch.stack(seen), self.model.d2t) if self.model.use_draft_vocab else torch.stack(seen)

    def oracle(self, text, anchor):
        tokens = torch.nn.functional.pad(text.tokens[: anchor + 1], (0, STEPS))
        features = torch.nn.functional.pad(self.features(text)[:anchor], (0, 0, 0, STEPS + 1))
        for step in range(STEPS):
            logits = self.logits(features, tokens, step + 1)[:, anchor - 1]
            tokens[anchor + 1 + step] = logits[step].argmax()
        return Drafted(logits)

    def loss(self, text):
        loss = 0
        for step, logits in enumerate(self.logits(self.features(text), text.tokens)):
            truth = text.tokens[step + 2 :]
            loss += torch.nn.functional.cross_entropy(logits[: len(truth)], truth)
        return loss


def speculators(name, text, layer, **options):
    drafter = Speculator(text, layer, **options)
    save_logits(save_checkpoint(name, drafter.model), text, drafter.oracle)


def trained(texts):
    layer = LlamaConfig(**LAYER | {"intermediate_size": 128})
    drafter = Speculator(texts[0], layer, draft_vocab_size=VOCABULARY, fc_norm=True, norm_before_residual=True)
    drafter.model.lm_head.requires_grad_()
    train(drafter.model, drafter.loss, texts, drafter.oracle)
    save_predictions(save_checkpoint("eagle3-trained", drafter.model), texts, drafter.oracle)


if __name__ == "__main__":
    deep = randomize_target(LlamaForCausalLM(LlamaConfig(**targets.SIZES | {"num_hidden_layers": 8})), seed=3)
    save_target("deep", deep, rope_theta=10_000)
    text = read_texts("deep", deep)[0]
    authors(text)
    specforge("eagle3-specforge", text)
    narrow = {"hidden_size": 16, "target_hidden_size": HIDDEN, "head_dim": 8, "fc_norm": True}
    specforge("eagle3-specforge-narrow", text, **narrow)
    deepspec(text)

    texts = targets.all_texts()
    hybrid = texts[-2]
    speculators("eagle3-speculators", hybrid, LlamaConfig(**LAYER), draft_vocab_size=REDUCED, norm_before_residual=True)
    biased = LlamaConfig(**LAYER, attention_bias=True)
    speculators("eagle3-speculators-normed", hybrid, biased, draft_vocab_size=VOCABULARY, norm_before_fc=True)
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5, "use_sliding_window": True}
    layer = Qwen3Config(**LAYER | {"num_hidden_layers": 2, "head_dim": 16}, **sliding)
    speculators("eagle3-speculators-qwen3", hybrid, layer, draft_vocab_size=REDUCED, fc_norm=True, norm_output=True)
    trained(texts)
