"""Makes the fixtures of the block drafters. Name some to make only those.

Needs transformers 5.15.0, dflash 0.1.0, specforge 0.2.0, speculators 0.9.0, nvidia-modelopt 0.49.0, and DeepSpec at
commit afdfa7c. Set TORCHDYNAMO_DISABLE=1.
"""

import sys

import torch
from block_oracles import DeepSpec, ModelOpt, SpecForge, Speculators, ZLab
from common import randomize, read_texts, save_checkpoint, save_logits, save_predictions, train
from targets import all_texts, lfm2

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 5}
SLIDING = MIXED | {"layer_types": ["sliding_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
GELU = {"hidden_act": "gelu_pytorch_tanh"}
SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 4.0}
CONVOLVED = {"conv_kernel_size": 3, "conv_group_size": 8}
SELECTED = CONVOLVED | {"selector_rank": 8, "selector_top_k": 6}
CONFIDENT = {"markov_rank": 8, "enable_confidence_head": True, "confidence_head_with_markov": True}

RANDOM = {
    "dflash": lambda: ZLab("DFlash", MIXED | {"rope_parameters": YARN, "attention_bias": True}, SCALED, taps=[0, 3]),
    "dflash-speculators": lambda: Speculators("DFlash", MIXED | GELU, draft_vocab_size=40),
    "dflash2": lambda: ZLab("DFlash2", SLIDING | {"is_causal": False}, SELECTED | SCALED),
    "dflash2-speculators": lambda: Speculators("DFlash2", SLIDING, **SELECTED),
    "dspark": lambda: DeepSpec("Qwen3", markov_head_type="vanilla", **CONFIDENT),
    "dspark-gemma": lambda: DeepSpec("Gemma4", markov_rank=0, enable_confidence_head=True),
    "dspark-specforge": lambda: SpecForge(markov_head_type="rnn", **CONFIDENT),
    "dspark-speculators": lambda: Speculators("DSpark", {}, draft_vocab_size=40, markov_head_type="gated", **CONFIDENT),
    "dspark-speculators-row1": lambda: Speculators("DSpark", {}, sample_from_anchor=False, **CONFIDENT),
    "lilicorr-causal": lambda: ModelOpt({"lilicorr_hidden_size": 32}, dflash_draft_attention="causal"),
    "lilicorr": lambda: ModelOpt(CONVOLVED, dflash_swa_window_size=5, dflash_attention_sink=True),
}
TRAINED = {
    "dflash-trained": lambda: ZLab("DFlash", {}, {}),
    "dflash2-trained": lambda: Speculators("DFlash2", {}, **SELECTED),
    "dspark-trained": lambda: DeepSpec("Qwen3", markov_head_type="vanilla", **CONFIDENT),
    "lilicorr-trained": lambda: ModelOpt({}),
}

if __name__ == "__main__":
    texts = all_texts()
    for name in sys.argv[1:] or RANDOM | TRAINED:
        print(name)
        torch.manual_seed(0)
        oracle = (RANDOM | TRAINED)[name]()
        randomize(oracle.model)
        oracle.borrow(texts[0].model)
        if name in RANDOM:
            folder = save_checkpoint(name, oracle.model, oracle.write)
            save_logits(folder, texts[0], oracle)
            if name == "dspark-specforge":  # the class of Liquid AI's drafters
                save_logits(folder, read_texts("lfm2", lfm2())[0], oracle)
        else:
            train(oracle.model, oracle.loss, texts, oracle)
            oracle.confirm(texts[0])
            save_predictions(save_checkpoint(name, oracle.model, oracle.write), texts, oracle)
