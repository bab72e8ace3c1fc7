"""Llama beside PyTorch: decoding, the time to a first answer, and the loss."""

import os
import subprocess
import sys
import tempfile
from statistics import median

import torch
import transformers as hf

import tenon

from . import llama_session
from .timing import NAMES, check, distance, median_seconds, milliseconds, print_row, timed

# bfloat16's roundings add up over the layers, by an amount that the weights decide. So Tenon may be
# this many times as far from eager PyTorch as torch.compile is, or as a few roundings are.
LEEWAY = 3
FEW_ROUNDINGS = 2 * 2.0**-8

STEPS_PER_TURN = 16


def torch_decoder(model, cache, one_token):
    def decode(tokens, past):
        positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        forward = one_token if past else model
        return forward(tokens, position_ids=positions, past_key_values=cache).logits

    return decode


def fresh_process_seconds(cache, *arguments):
    command = [sys.executable, llama_session.__file__, *map(str, arguments)]
    # With a driver present, NVRTC keeps a cache of its own.
    caches = {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
    return float(subprocess.check_output(command, env=os.environ | caches))


def report_start(folder, device, sizes, compiling_seconds):
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (fresh_process_seconds(cache, folder, device, *sizes) for _ in range(2))
        upload = fresh_process_seconds(cache, folder, device)
    for title, seconds in [
        ("Llama, first answer, less the weights' upload", [None, compiling_seconds, cold - upload]),
        ("Llama, the same with a warm kernel cache", [None, None, warm - upload]),
        ("Llama, the weights' upload", [None, None, upload]),
    ]:
        print_row(title, seconds, lambda each: f"{each:.3g} s")


def report_decoding(folder, model, device, small):
    prompt, end = (8, 24) if small else (128, 400)
    title, config = f"Llama, one token, {prompt} to {end} cached", model.config
    tokens = torch.randint(config.vocab_size, (1, end), device=device)
    compiled = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True)
    decoders = [
        torch_decoder(model, hf.DynamicCache(), model),
        torch_decoder(model, hf.StaticCache(config, max_cache_len=end), compiled),
        llama_session.Decoder(folder, device, config.num_hidden_layers),
    ]
    prefill_seconds = [timed(decode, tokens[:, :prompt], 0)[0] for decode in decoders]
    seconds, logits = [[] for _ in decoders], [[] for _ in decoders]
    for first in range(prompt, end, STEPS_PER_TURN):
        for index, decode in enumerate(decoders):
            for past in range(first, min(first + STEPS_PER_TURN, end)):
                step_seconds, step_logits = timed(decode, tokens[:, past : past + 1].clone(), past)
                seconds[index].append(step_seconds)
                logits[index].append(step_logits.clone())

    eager, peer, ours = (torch.cat(each) for each in logits)
    check(title, NAMES[2], ours, eager, LEEWAY * max(distance(peer, eager), FEW_ROUNDINGS))
    print_row(title, [median(each) for each in seconds], milliseconds)
    del decoders  # makes room for the fresh processes
    sizes = config.num_hidden_layers, prompt
    report_start(folder, device, sizes, prefill_seconds[1] + seconds[1][0])


def report_loss(folder, model, device, small):
    length = 48 if small else 2048
    title = f"Llama, loss of 1x{length}"
    tokens = torch.randint(model.config.vocab_size, (1, length), device=device)
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    session = tenon.InferenceSession(folder / "loss.onnx", device=device, strict=True)

    # Without a mask, PyTorch is free to use its fastest attention.
    def loss():
        return model(tokens, labels=tokens, use_cache=False).loss

    calls = [loss, torch.compile(loss), lambda: session.run(None, feed)[0]]
    check(title, NAMES[2], calls[2](), loss(), FEW_ROUNDINGS)
    print_row(title, median_seconds(calls), milliseconds)
