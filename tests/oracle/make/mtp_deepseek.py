"""Makes the fixtures of DeepSeek's and GLM's MTP heads, single and chained, with a target of each family.

Needs transformers 5.27.1.
"""

import re
import shutil
import tempfile
from pathlib import Path

import targets
import torch
from common import (
    FIXTURES,
    Drafted,
    randomize,
    randomize_target,
    read_texts,
    save_logits,
    save_predictions,
    save_target,
    train,
)
from safetensors.torch import save_file
from steps import STEPS, draft, single_experts
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

DEPTH = 2
SIZES = targets.SIZES | {
    "num_hidden_layers": DEPTH,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "rope_theta": 500.0,
}
LATENT = {
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-6,
}
GLM = {"use_qk_norm": True, "attention_bias": True, "partial_rotary_factor": 0.5}


def make_target(name, family, heads, **options):
    config = AutoConfig.for_model(family, **SIZES | options, experts_implementation="eager")
    model = randomize_target(AutoModelForCausalLM.from_config(config), seed=5)
    published = {"num_nextn_predict_layers": heads, "rope_theta": 500.0, "rope_scaling": None}
    save_target(name, model, **published | options)
    config.num_mtp_layers, config.mtp_mlp_layer_types = heads, ["sparse"] * heads
    return read_texts(name, model.requires_grad_(False))


class Heads:
    def __init__(self, text):
        self.target = text.model
        self.count = self.target.config.num_mtp_layers
        self.model = MtpModel(self.target, self.count).eval()
        randomize(self.model.layers)
        for name, bias in self.model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.copy_(torch.tensor([0.25, -0.25, 0.125, 0]))

    def run(self, hidden, tokens, head=0):
        outputs = self.model.forward_layer(head, hidden, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)
        return outputs, self.model.shared_head(outputs)

    def oracle(self, text, anchor):
        hidden, tokens = text.states[-1][:, :anchor], text.tokens[None, 1 : anchor + 1]
        if self.count == 1:
            return draft(hidden, tokens, self.run)
        return Drafted(self.model(tokens, hidden, None, torch.arange(1, anchor + 1)[None], None)[1][0])

    def loss(self, text):
        """Head k is given the true tokens where the class's `forward` would give it drafted ones."""
        loss, hidden = 0, text.states[-1]
        for head in range(self.count):
            truth = text.tokens[head + 2 :]
            hidden, logits = self.run(hidden[:, : len(truth)], text.tokens[None, head + 1 : -1], head)
            loss += torch.nn.functional.cross_entropy(logits[0], truth)
        return loss

    def save(self, name):
        """Write the heads under their published names, and check that the class reads the same weights back."""
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        tensors = {}
        for key, tensor in self.model.layers.state_dict().items():
            head, part = re.fullmatch(r"(\d+)\.(?:mtp_block\.)?(.*)", key).groups()
            tensors[f"model.layers.{DEPTH + int(head)}.{part.replace('post_norm', 'shared_head.norm')}"] = tensor.half()
        save_file(single_experts(tensors), folder / "mtp.safetensors", {"format": "pt"})
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(folder / "mtp.safetensors", Path(scratch) / "model.safetensors")
            self.target.config.name_or_path, self.target.config.dtype = scratch, torch.float32
            self.target._keys_to_ignore_on_load_unexpected = [r"model\.layers\."]  # it expects full-size layer numbers
            torch.testing.assert_close(MtpModel.from_pretrained(self.target).state_dict(), self.model.state_dict())
        return folder


def random_heads(name, text):
    heads = Heads(text)
    save_logits(heads.save(name), text, heads.oracle)


if __name__ == "__main__":
    random_heads("mtp-deepseek_v3", make_target("deepseek", "deepseek_v3", 1, **LATENT)[0])
    random_heads("mtp-glm4_moe_lite", make_target("glm-lite", "glm4_moe_lite", 1, **LATENT)[0])
    random_heads("mtp-glm4_moe", make_target("glm", "glm4_moe", 1, **GLM)[0])

    texts = make_target("glm-chained", "glm4_moe", STEPS, **GLM)
    random_heads("mtp-chained", texts[0])
    heads = Heads(texts[0])
    train(heads.model.layers, heads.loss, texts, heads.oracle)
    save_predictions(heads.save("mtp-chained-trained"), texts, heads.oracle)
