"""Makes the fixtures of the Gemma 4 assistant, and `gemma`, its target. Needs transformers 5.27.1."""

import json
from types import SimpleNamespace

import targets
import torch
from common import (
    HIDDEN,
    LENGTH,
    PROMPT,
    VOCABULARY,
    Drafted,
    randomize,
    randomize_target,
    read_texts,
    save_checkpoint,
    save_logits,
    save_predictions,
    save_target,
    train,
)
from steps import STEPS
from transformers import (
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4ForCausalLM,
    Gemma4TextConfig,
    GenerationConfig,
)
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

WINDOW = 8
PUBLISHED = {"global_head_dim": 32}  # published configs have this key, which transformers now writes in another form
SIZES = targets.SIZES | PUBLISHED | {"sliding_window": WINDOW, "hidden_size_per_layer_input": 0}
TYPES = ["sliding_attention", "full_attention"]


def make_target():
    """The last two layers have no cache, and the first two are not the last of their types."""
    config = Gemma4TextConfig(**SIZES | {"num_hidden_layers": 6}, layer_types=TYPES * 3, num_kv_shared_layers=2)
    model = randomize_target(Gemma4ForCausalLM(config), seed=6).requires_grad_(False)
    model.get_input_embeddings().weight /= 8  # or the scaled embedding drowns the layers
    save_target("gemma", model, **PUBLISHED)
    return read_texts("gemma", model)


class Assistant:
    def __init__(self, texts, hidden, **options):
        sizes = SIZES | {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 2}
        layers = Gemma4TextConfig(**sizes, layer_types=TYPES, vocab_size_per_layer_input=0)
        config = Gemma4AssistantConfig(text_config=layers, backbone_hidden_size=HIDDEN, **options)
        self.model = randomize(Gemma4AssistantForCausalLM(config))
        for layer, scalar in zip(self.model.model.layers, (0.75, 1.25), strict=True):
            layer.layer_scalar.fill_(scalar)
        if config.use_ordered_embeddings:
            order = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
            self.model.masked_embedding.token_ordering.copy_(order)
        self.model.generation_config.num_assistant_tokens = STEPS
        self.embed = texts[0].model.get_input_embeddings()
        self.shared = {id(t): t.model(t.tokens[None], return_shared_kv_states=True).shared_kv_states for t in texts}

    def cached(self, text, anchor):
        """The keys and values that the target's cache hands out when it reads the token before the anchor."""
        first = {"sliding_attention": max(anchor - WINDOW, 0), "full_attention": 0}
        return {kind: [part[:, :, first[kind] : anchor] for part in self.shared[id(text)][kind]] for kind in TYPES}

    def oracle(self, text, anchor):
        settings = GenerationConfig(max_length=2 * LENGTH)
        generator = SinglePositionMultiTokenCandidateGenerator(self.model, self.embed, settings)
        outputs = SimpleNamespace(
            hidden_states=[text.states[-1][:, :anchor]], shared_kv_states=self.cached(text, anchor)
        )
        logits = generator.get_candidates(text.tokens[None, : anchor + 1], {}, outputs, False, 0)[1][0]
        if self.model.config.use_ordered_embeddings:  # it gives the tokens left out the least score, less one
            logits[logits == logits.amin(-1, keepdim=True)] = -torch.inf
        return Drafted(logits)

    def loss(self, text):
        """The generator's steps, given the true tokens, for some anchors at random."""
        loss = 0
        for anchor in (PROMPT + torch.randperm(LENGTH - STEPS - PROMPT)[:6]).tolist():
            hidden = text.states[-1][:, anchor - 1 : anchor]
            fixed = {"position_ids": torch.tensor([[anchor]]), "shared_kv_states": self.cached(text, anchor)}
            for at in range(anchor, anchor + STEPS):
                embedded = self.embed(text.tokens[None, at : at + 1])
                output = self.model(inputs_embeds=torch.cat([embedded, hidden], -1), **fixed)
                loss += torch.nn.functional.cross_entropy(output.logits[0, 0], text.tokens[at + 1])
                hidden = output.last_hidden_state
        return loss

    def save(self, name):
        folder = save_checkpoint(name, self.model)
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= PUBLISHED
        (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
        return folder


if __name__ == "__main__":
    torch.manual_seed(0)
    texts = make_target()
    ordered = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
    for name, options in (("assistant", {}), ("assistant-ordered", ordered)):
        assistant = Assistant(texts, 16, **options)
        save_logits(assistant.save(name), texts[0], assistant.oracle)
    assistant = Assistant(texts, HIDDEN)
    train(assistant.model, assistant.loss, texts, assistant.oracle)
    save_predictions(assistant.save("assistant-trained"), texts, assistant.oracle)
