"""Makes the fixtures of Qwen's MTP heads, and `next`, a Qwen3-Next target.

Needs transformers 5.15.0 and speculators 0.9.0. Set TORCHDYNAMO_DISABLE=1.
"""

import copy
import shutil
import tempfile
from pathlib import Path

import targets
import torch
from common import (
    FIXTURES,
    LENGTH,
    randomize,
    randomize_target,
    read_texts,
    save_checkpoint,
    save_logits,
    save_predictions,
    save_target,
    train,
)
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP, MTPConverter
from speculators.models import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from steps import STEPS, draft, single_experts
from transformers import Qwen3_5MoeTextConfig, Qwen3NextConfig, Qwen3NextForCausalLM

EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
LINEAR = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


class Head:
    def __init__(self, text, layer=None):
        layer = copy.deepcopy(layer or text.model.config)
        layer._attn_implementation, layer._experts_implementation = "sdpa", "eager"
        proposals = SpeculatorsConfig(
            algorithm="mtp",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=STEPS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        )
        self.model = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=layer, speculators_config=proposals))
        del self.model.verifier_lm_head
        for name, weight in self.model.named_parameters():
            if name.endswith("norm.weight") and layer.model_type != "qwen3":  # gains less one, sized as published
                weight.data.fill_(-0.6 if name.endswith(("token_layernorm.weight", "hidden_layernorm.weight")) else 0.3)
        randomize(self.model)
        self.model.embed_tokens.weight.data.copy_(text.model.get_input_embeddings().weight)
        self.model.lm_head.weight.data.copy_(text.model.get_output_embeddings().weight)

    def run(self, hidden, tokens):
        rotation = self.model.rotary_emb(hidden, torch.arange(tokens.shape[1])[None])
        outputs = self.model.mtp_layers[0](hidden, self.model.embed_tokens(tokens), position_embeddings=rotation)
        return outputs, self.model.lm_head(outputs)

    def oracle(self, text, anchor):
        return draft(text.states[-1][:, :anchor], text.tokens[None, 1 : anchor + 1], self.run)

    def loss(self, text):
        """The class's own loss, which aligns the rows itself."""
        return self.model(text.tokens[None], text.states[-1], loss_mask=torch.ones(1, LENGTH))[1]


def vendor_name(name):
    for vendor, theirs in (*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP):
        if name.startswith(theirs):
            return vendor + name.removeprefix(theirs)
    raise KeyError(name)


def as_vendor_saves_it(folder):
    """Turn a saved speculator into an mtp.safetensors, from which speculators' converter gets the same weights back."""
    tensors = load_file(folder / "model.safetensors")
    for path in ("model.safetensors", "config.json"):
        (folder / path).unlink()
    renamed = single_experts({vendor_name(name): tensor for name, tensor in tensors.items()})
    save_file(renamed, folder / "mtp.safetensors", {"format": "pt"})
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "mtp.safetensors", Path(scratch) / "model.safetensors")
        torch.testing.assert_close(MTPConverter().convert_to_state_dict(scratch), tensors, rtol=0, atol=0)


def random_head(name, text, layer=None):
    head = Head(text, layer)
    save_logits(save_checkpoint(name, head.model), text, head.oracle)
    return FIXTURES / name


def trained(texts):
    layer = copy.deepcopy(texts[0].model.config)
    layer.intermediate_size = 128
    head = Head(texts[0], layer)
    train(head.model, head.loss, texts, head.oracle)
    save_predictions(save_checkpoint("mtp-trained", head.model), texts, head.oracle)


if __name__ == "__main__":
    texts = targets.all_texts()
    dense, hybrid = texts[0], texts[-2]
    random_head("mtp-speculators", dense)
    rope = hybrid.model.config.rope_parameters
    moe = Qwen3_5MoeTextConfig(**targets.SIZES | EXPERTS | LINEAR, rope_parameters=rope)
    random_head("mtp-speculators-moe", hybrid, moe)
    as_vendor_saves_it(random_head("mtp-qwen3_5", hybrid))

    torch.manual_seed(0)
    rope = {"rope_theta": 500.0, "partial_rotary_factor": 0.5}
    config = Qwen3NextConfig(**targets.SIZES | EXPERTS | LINEAR | rope, experts_implementation="eager")
    target = randomize_target(Qwen3NextForCausalLM(config), seed=4)
    save_target("next", target, full_attention_interval=2, **rope)
    as_vendor_saves_it(random_head("mtp-qwen3_next", read_texts("next", target)[0]))
    trained(texts)
