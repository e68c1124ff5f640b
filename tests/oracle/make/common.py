"""What the scripts that make the fixtures share. Needs torch 2.13.0 and transformers 5.15.0.

An oracle is a function `oracle(text, anchor)`. It drafts greedily after `text.tokens[anchor]`, from the target's states
before that token, and returns a `Drafted`.
"""

import json
import shutil
import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

FIXTURES = Path(__file__).parents[1] / "fixtures"
ALPHABET = [*string.ascii_letters, *string.digits, "<mask>", "<end>"]
VOCABULARY, MASK, END = len(ALPHABET), len(ALPHABET) - 2, len(ALPHABET) - 1
HIDDEN = 32
PROMPT, LENGTH = 6, 48  # tokens in a prompt, and in the prompt with its continuation
ANCHORS = (1, 2, 9, 10, 23)  # where logits are compared
LEARNT = 0.85  # training stops here, so that some drafts are still rejected


@dataclass
class Text:
    """A prompt with the target's greedy continuation."""

    target: str
    model: torch.nn.Module
    tokens: torch.Tensor  # [LENGTH]
    states: tuple[torch.Tensor, ...]  # transformers' hidden_states, each [1, LENGTH, hidden]


@dataclass
class Drafted:
    logits: torch.Tensor  # [n, VOCABULARY], with -inf for the tokens that the drafter cannot choose
    confidence: torch.Tensor | None = None  # [n] probabilities


@torch.no_grad()
def randomize(module, seed=0):
    """Redraw every weight, norms and biases too, since their defaults hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(weight + 0.3 * noise if weight.ndim == 1 else noise / weight.shape[-1] ** 0.5)
    return rounded(module)


@torch.no_grad()
def rounded(module):
    """Fixtures are stored in 16 bits, so the oracle must use the same values."""
    for weight in module.parameters():
        weight.copy_(weight.half())
    return module.eval()


@torch.no_grad()
def randomize_target(model, seed=0):
    """All targets get the same embedding and head. Each layer outweighs those before it, so that no two taps agree."""
    randomize(model, seed)
    generator = torch.Generator().manual_seed(0)
    for table, scale in ((model.get_input_embeddings(), 1.0), (model.get_output_embeddings(), 0.6)):
        table.weight.copy_(scale * torch.randn(table.weight.shape, generator=generator))
    model.get_output_embeddings().weight[MASK:] = 0
    for name, weight in model.named_parameters():
        if ".layers." in name and name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            depth = int(name.split(".layers.")[1].split(".")[0]) + 1
            weight *= 2.5**depth * (1 if "down_proj" in name else 0.4)  # strong attention makes the text repeat
    return rounded(model)


@torch.no_grad()
def continue_prompt(model, seed):
    """The first random prompt whose continuation is varied, and has no near-tie that rounding could turn."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        tokens = torch.randint(MASK, (PROMPT,), generator=generator)
        while len(tokens) < LENGTH:
            best = model(tokens[None], use_cache=False).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < 0.02 or best.indices[0] >= MASK:
                break
            tokens = torch.cat([tokens, best.indices[:1]])
        if len(tokens) == LENGTH and len(tokens.unique()) >= LENGTH // 2:
            return tokens


def save_target(name, model, **config):
    """Write a target as a model folder, with two texts. `config` overrides entries of its config.json."""
    folder = save_checkpoint(f"targets/{name}", model)
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": END} | config
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(ALPHABET)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(ALPHABET[MASK:])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": ALPHABET[END]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")
    (folder / "texts.json").write_text(json.dumps([continue_prompt(model, seed).tolist() for seed in range(2)]) + "\n")


@torch.no_grad()
def read_texts(name, model):
    rows = torch.tensor(json.loads((FIXTURES / "targets" / name / "texts.json").read_text()))
    return [
        Text(name, model, row, model(row[None], output_hidden_states=True, use_cache=False).hidden_states)
        for row in rows
    ]


def save_checkpoint(name, model, write=None):
    """Let the class write itself, by `save_pretrained` or `write(folder)`. Keep the config, and 16-bit weights."""
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    (write or model.save_pretrained)(folder)
    for path in list(folder.iterdir()):
        if path.suffix == ".safetensors":
            tensors = {key: t.half() if t.is_floating_point() else t.clone() for key, t in load_file(path).items()}
            save_file(tensors, path, {"format": "pt"})
        elif path.name != "config.json":
            path.unlink()
    return folder


@torch.no_grad()
def save_logits(folder, text, oracle):
    """Record the oracle's logits at each of ANCHORS, in the target's first text."""
    drafts = [oracle(text, anchor) for anchor in ANCHORS]
    arrays = {"anchors": np.array(ANCHORS), "logits": torch.stack([draft.logits for draft in drafts]).numpy()}
    if drafts[0].confidence is not None:
        arrays["confidence"] = torch.stack([draft.confidence for draft in drafts]).numpy()
    np.savez_compressed(folder / f"logits-{text.target}.npz", **arrays)


@torch.no_grad()
def predictions(text, oracle):
    """[LENGTH, n]: the oracle's draft after each token of the continuation, and -1 elsewhere."""
    drafts = torch.stack([oracle(text, anchor).logits.argmax(-1) for anchor in range(PROMPT, LENGTH - 1)])
    return torch.nn.functional.pad(drafts, (0, 0, PROMPT, 1), value=-1)


def accepted_share(texts, oracle):
    hits = []
    for text in texts:
        drafts = predictions(text, oracle)
        truth = text.tokens[PROMPT + 1 :].unfold(0, drafts.shape[1], 1)
        hits.append((drafts[PROMPT : PROMPT + len(truth)] == truth).cumprod(1).float())
    return torch.cat(hits).mean().item()


def train(module, loss, texts, oracle, rate=1e-2):
    """Lower `loss(text)` until the oracle predicts most of the continuations."""
    optimizer = torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], rate)
    for step in range(1, 2001):
        module.train()
        optimizer.zero_grad()
        sum(map(loss, texts)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        if step % 4 == 0:
            rounded(module)
            if (share := accepted_share(texts, oracle)) >= LEARNT:
                print(f"{step} steps: {share:.0%} of drafted tokens are accepted")
                return
    raise RuntimeError("The drafter has not learnt the texts.")


def save_predictions(folder, texts, oracle):
    for target in {text.target for text in texts}:
        drafts = [predictions(text, oracle) for text in texts if text.target == target]
        np.savez_compressed(folder / f"drafts-{target}.npz", drafts=torch.stack(drafts).numpy().astype(np.int8))
