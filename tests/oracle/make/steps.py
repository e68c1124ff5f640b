"""What the scripts for EAGLE-3 and MTP share."""

import torch
from common import VOCABULARY, Drafted

STEPS = 3


def widened(logits, offsets):
    """The logits of a reduced vocabulary, each in the column of its token."""
    full = torch.full((*logits.shape[:-1], VOCABULARY), -torch.inf)
    full[..., torch.arange(len(offsets)) + offsets] = logits
    return full


def draft(hidden, tokens, run):
    """Draft with no cache. `run(hidden, tokens)` reads all the rows causally, and gives their outputs and logits."""
    drafted = []
    for _ in range(STEPS):
        outputs, logits = run(hidden, tokens)
        drafted.append(logits[0, -1])
        hidden = torch.cat([hidden, outputs[:, -1:]], 1)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    return Drafted(torch.stack(drafted))


def single_experts(tensors):
    """Published checkpoints hold a matrix for each expert where transformers holds one tensor for them all."""
    singles = {}
    for name, tensor in tensors.items():
        experts, _, part = name.rpartition(".")
        if not experts.endswith(".experts"):
            singles[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                singles[f"{experts}.{index}.{part}.weight"] = matrix.clone()
    return singles
