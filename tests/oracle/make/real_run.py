"""Trains a small EAGLE-3 for SmolLM2-135M with the `speculators` class, and compares its acceptance with ours.

python real_run.py texts FOLDER      needs edgespec: writes the target's replies
python real_run.py train FOLDER      needs what eagle3.py needs: writes the drafter, and prints its own figure
python real_run.py decode FOLDER     needs edgespec: prints the figure of the decoding loop
"""

import json
import random
import sys
import time
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS, STEPS, DRAFT_VOCABULARY, REPLY_TOKENS, MINUTES = [2, 15, 27], 3, 4096, 96, 12
TASKS = (
    "Explain {} to a child.|What is the history of {}?|List five facts about {}.|Write a short story about {}.|"
    "Why should we care about {}?|Write an email to a friend about {}.|How do I learn more about {}?|"
    "Write a Python class that models {}.|What do people get wrong about {}?|Describe {} in detail."
)
SEEN = (
    "volcanoes bees chess coffee railways bridges sleep taxes jazz deserts vaccines bread satellites rivers glass "
    "elections wolves libraries batteries gardening football clocks whales banks forests painting robots tea maps "
    "cities music rain horses computers farming hospitals mountains ships languages planets schools cameras running "
    "cheese islands magnets theatre insects passwords recycling"
)
UNSEEN = "lighthouses penguins bicycles earthquakes"


def texts(folder):
    import edgespec

    with edgespec.load(TARGET, draft="none") as session:
        for name, subjects in (("seen", SEEN), ("unseen", UNSEEN)):
            asked = [task.format(subject) for subject in subjects.split() for task in TASKS.split("|")]
            prompts = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in asked]
            replies = session.generate(prompts, raw=True, max_tokens=REPLY_TOKENS)
            rows = [(session.encode(prompt), reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
            (folder / f"{name}.json").write_text(json.dumps(rows))


def train(folder):
    import torch
    from speculators.models import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.models.eagle3.data import shift_batch
    from transformers import AutoModelForCausalLM, LlamaConfig

    seen, unseen = (json.loads((folder / f"{name}.json").read_text()) for name in ("seen", "unseen"))
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32).requires_grad_(False)
    layer = LlamaConfig(**target.config.to_dict() | {"num_hidden_layers": 1, "tie_word_embeddings": False})
    layer._attn_implementation = "eager"
    options = {"eagle_aux_hidden_state_layer_ids": TAPS, "fc_norm": True, "norm_before_residual": True}
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=DRAFT_VOCABULARY, **options)
    model = Eagle3DraftModel(config)
    counts = torch.tensor([token for _, reply in seen for token in reply]).bincount(minlength=layer.vocab_size)
    ids = counts.topk(DRAFT_VOCABULARY).indices.sort().values
    columns = torch.full((layer.vocab_size,), -100).index_copy(0, ids, torch.arange(len(ids)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.02) if weight.ndim > 1 else weight.fill_(1)
        model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        model.lm_head.requires_grad_().weight.copy_(target.lm_head.weight[ids])
        model.d2t.copy_(ids - torch.arange(len(ids)))
        model.t2d.copy_(columns >= 0)

    def read(prompt, reply):
        tokens = torch.tensor(prompt + reply)
        states = target.model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
        return tokens, torch.cat([states[tap][0] for tap in TAPS], -1)

    def predict(tokens, features):
        """For each step, the logits and the true columns. Row t of step s predicts token t + s + 2."""
        unused = dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "lengths"), tokens)
        given = {"input_ids": tokens, "hidden_states": features, "position_ids": torch.arange(len(tokens))}
        batch, steps = shift_batch(given | unused), []
        inputs = {key: batch[key][None] for key in given}
        with model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0])):
            model(**inputs, document_ids=torch.zeros_like(inputs["input_ids"]), ttt_steps=STEPS)
        return [(logits[: len(tokens) - s - 2], columns[tokens[s + 2 :]]) for s, logits in enumerate(steps)]

    examples = [read(*row) for row in seen]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    began, updates = time.monotonic(), 0
    while (done := (time.monotonic() - began) / 60 / MINUTES) < 1:
        optimizer.param_groups[0]["lr"] = 1e-3 * min(20 * done, 1 - done)
        optimizer.zero_grad()
        for example in random.sample(examples, 2):
            sum(torch.nn.functional.cross_entropy(*step) for step in predict(*example)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        updates += 1
    model.eval().requires_grad_(False).save_pretrained(folder / "drafter")

    accepted = rounds = 0
    for prompt, reply in unseen:
        hits = [(logits.argmax(-1) == truth).tolist() for logits, truth in predict(*read(prompt, reply))]
        anchor, last = len(prompt) - 1, len(prompt) + len(reply) - 1
        while anchor < last:
            run = 0
            while run < min(STEPS, last - anchor - 1) and hits[run][anchor - 1]:
                run += 1
            accepted, rounds, anchor = accepted + run, rounds + 1, anchor + run + 1
    print(f"{updates} updates. The class has {accepted / rounds:.3f} accepted tokens a round, in {rounds} rounds.")


def decode(folder):
    import edgespec

    accepted = rounds = 0
    with edgespec.load(TARGET, draft=folder / "drafter") as session:
        for prompt, tokens in json.loads((folder / "unseen.json").read_text()):
            reply = session.sequence(prompt, max_tokens=REPLY_TOKENS, draft_tokens=STEPS).run()
            assert reply.tokens == tokens
            accepted, rounds = accepted + reply.stats.accepted, rounds + reply.stats.rounds
    print(f"edgespec has {accepted / rounds:.3f} accepted tokens a round, in {rounds} rounds.")


if __name__ == "__main__":
    {"texts": texts, "train": train, "decode": decode}[sys.argv[1]](Path(sys.argv[2]))
