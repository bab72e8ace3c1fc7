"""Causal language models, with a key and value cache or with a loss."""

from dataclasses import replace
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from . import SMOLLM2
from .case import BATCH_SEQ, Case, Feed, fields, padding, text


def cached_lm(model: Any, kv_heads: int, head_dim: int) -> Case:
    """A causal LM with past in and present out: prefill, decode, continuation."""
    layers = range(model.config.num_hidden_layers)
    slots = [f"{i}.{kind}" for i in layers for kind in ("key", "value")]

    def call(model: nn.Module, **feed: Tensor) -> list[Tensor]:
        cache = hf.DynamicCache()
        for i in layers:
            cache.update(*(feed.pop(f"past_key_values.{i}.{k}") for k in ("key", "value")), i)
        logits = model(**feed, past_key_values=cache, use_cache=True).logits
        return [logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))]

    def feed(batch: int, seq: int, past: int, left: bool = True) -> Feed:
        mask = padding(batch, past + seq).flip(1) if left else padding(batch, past + seq)
        return {
            "input_ids": torch.randint(3, model.config.vocab_size, (batch, seq)) * mask[:, past:],
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, past:],
        } | {f"past_key_values.{s}": torch.randn(batch, kv_heads, past, head_dim) for s in slots}

    inputs = {"input_ids": BATCH_SEQ, "attention_mask": "batch total", "position_ids": BATCH_SEQ}
    inputs |= {f"past_key_values.{s}": "batch _ past" for s in slots}
    outputs = {"logits": BATCH_SEQ} | {f"present.{s}": "batch _ total" for s in slots}
    # Left padding gives a prefill's pad queries nothing to attend to. Only torchscript keeps
    # PyTorch's result for such rows in every version, so dynamo's prefill pads on the right.
    sets = [(2, 13, 0), (1, 1, 17), (3, 5, 22)]
    right = [(*sets[0], False), *sets[1:]]
    return Case(model, call, inputs, outputs, feed, (2, 6, 4), right, torchscript_sets=sets)


def labelled_lm(model: Any) -> Case:
    """A causal LM with labels in and the loss out."""

    def feed(batch: int, seq: int) -> Feed:
        tokens = text(model.config.vocab_size, batch, seq)
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
        labels[:, : seq // 4] = -100  # the prompt
        return tokens | {"labels": labels}

    inputs = dict.fromkeys(["input_ids", "attention_mask", "labels"], BATCH_SEQ)
    call = fields("loss", use_cache=False)
    return Case(model, call, inputs, {"loss": ""}, feed, (2, 6), [(1, 7), (3, 19), (4, 64)])


def llama_model(full: bool) -> Any:
    vocab, width, ffn, layers, heads, kv_heads = (
        (49152, 576, 1536, 30, 9, 3) if full else (259, 96, 176, 2, 6, 2)
    )
    config = hf.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
    )
    return hf.LlamaForCausalLM(config)


def llama(full: bool) -> Case:
    """Llama, grouped-query attention, KV cache (full: SmolLM2-135M)."""
    model = llama_model(full)
    return cached_lm(model, model.config.num_key_value_heads, model.config.head_dim)


def llama_loss(full: bool) -> Case:
    """Llama from labels to the scalar loss (full: SmolLM2-135M)."""
    return labelled_lm(llama_model(full))


def gpt2(full: bool) -> Case:
    """GPT-2 with a KV cache (full: 124M)."""
    tiny = {"vocab_size": 259, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}
    config = hf.GPT2Config(**({} if full else tiny))
    return cached_lm(hf.GPT2LMHeadModel(config), config.n_head, config.n_embd // config.n_head)


def smollm2(full: bool) -> Case:
    """SmolLM2 with its published weights and a KV cache. It has one size."""
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    case = cached_lm(model, model.config.num_key_value_heads, model.config.head_dim)
    # A cache of noise is far from anything that a trained model has seen, and amplifies rounding
    # until PyTorch and ONNX Runtime disagree. So the one data set has an empty cache.
    return replace(case, sets=[(1, 13, 0)], torchscript_sets=(), pretrained=True)
