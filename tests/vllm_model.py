"""How the stand-in for vLLM reads a model, and shapes its logits."""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
FUSED |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NEUTRAL |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@functools.cache
def read_model(folder, dtype):
    """Also whether vLLM builds it untied, as it does if the checkpoint has a copy of a tied head."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model, model.config.tie_word_embeddings and "lm_head.weight" in load_file(Path(folder, "model.safetensors"))


def shape_logits(raw, prompt, tokens, shaping):
    logits, seen, penalty = raw.clone(), list({*prompt, *tokens}), shaping["repetition_penalty"]
    logits[seen] = torch.where(raw[seen] > 0, raw[seen] / penalty, raw[seen] * penalty)
    for token in set(tokens):
        logits[token] -= shaping["presence_penalty"] + shaping["frequency_penalty"] * tokens.count(token)
    logits /= shaping["temperature"] or 1
    if (shaping["top_k"], shaping["top_p"], shaping["min_p"]) != (0, 1, 0):
        masses, order = logits.softmax(0).sort(descending=True)
        dropped = (masses.cumsum(0) - masses >= shaping["top_p"]) | (masses < shaping["min_p"] * masses[0])
        dropped[shaping["top_k"] or len(dropped) :] = True
        logits[order[dropped]] = -torch.inf
    return logits
