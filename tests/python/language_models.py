"""Tiny language models with their tokenizers, written into folders."""

import json

import numpy as np
import onnx
from onnx import numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from operator_checks import normal

START, END, TURN = 256, 257, 258
VOCABULARY_SIZE, POSITIONS, WIDTH = 259, 1200, 8


def byte_tokenizer():
    """Each byte is the token of its number, as in GPT-2 with no merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spellings = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(spellings, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    return tokenizer


WORDS = {"▁": 259, "▁one": 260, "▁two": 261}


def word_tokenizer():
    """As Llama 2's: a start token, words that carry their space, and bytes for all else."""
    pieces = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": START, "</s>": END}
    scored = [(piece, -1.0) for piece in [*pieces, "<turn>", *WORDS]]
    tokenizer = Tokenizer(models.Unigram(scored, TURN, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]>{text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def write(folder, model, tokenizer=None, file="model.onnx", **settings):
    """Each of `settings` is the content of the JSON file of that name."""
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / file)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def by_position(logits):
    """A model whose logits depend only on the position."""
    text = """g (int64[b, n] input_ids, int64[b, n] position_ids) => (float[b, n, v] logits) {
        logits = Gather(table, position_ids)
    }"""
    return parse(text, table=np.asarray(logits, np.float32))


def reciting(tokens, prompt_length=1):
    """A model that answers a prompt of that length with these tokens, and then only with "."."""
    script = [0] * (prompt_length - 1) + list(tokens)
    return by_position(np.eye(300)[script + [ord(".")] * (POSITIONS - len(script))])


# ---- One layer of attention, in each style of cache ----

WEIGHTS = {
    "words": normal(VOCABULARY_SIZE, WIDTH),
    "places": normal(POSITIONS, WIDTH),
    "head": normal(WIDTH, VOCABULARY_SIZE),
}
CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "second": np.array([1]),
}


def greedy_tokens(prompt, count):
    """The layer's answer, computed afresh for each token in float64."""
    words, places, head = (x.astype(float) for x in WEIGHTS.values())
    tokens = list(prompt)
    for _ in range(count):
        states = words[tokens] + places[: len(tokens)]
        shares = np.exp(states @ states[-1] / -np.sqrt(WIDTH))
        tokens.append(int((shares @ states / shares.sum() @ head).argmax()))
    return tokens[len(prompt) :]


EMBED = """
    embedded = Gather(words, input_ids)
    placed = Gather(places, position_ids)
    sum = Add(embedded, placed)
    value = Unsqueeze(sum, second)
    key = Neg(value)
"""
COUNT_POSITIONS = """
    shape = Shape(input_ids)
    length = Gather(shape, one)
    position_ids = Range(zero, length, one)
"""
FINISH = """
    squeezed = Squeeze(mixed, second)
    logits = MatMul(squeezed, head)
"""
# This reads the attention mask, so that one of the wrong length or content shows.
CAUSAL_MASK = """
    mask_shape = Shape(attention_mask)
    total = Gather(mask_shape, one)
    keys = Range(zero, total, one)
    wide = Cast<to = 7>(position_ids)
    queries = Transpose(wide)
    earlier = LessOrEqual(keys, queries)
    shown = Cast<to = 9>(attention_mask)
    mask = And(earlier, shown)
"""


def attending(style):
    cache = f"[batch, 1, past, {WIDTH}]"
    inputs = "int64[batch, n] input_ids, int64[batch, total] attention_mask"
    inputs += ", int64[batch, n] position_ids"
    pairs = {"old_keys": "past_key_values.0.key", "old_values": "past_key_values.0.value"}
    pairs |= {"all_keys": "present.0.key", "all_values": "present.0.value"}
    separate = f"float{cache} old_keys, float{cache} old_values"
    outputs = "logits, all_keys, all_values"
    append = """all_keys = Concat<axis = 2>(old_keys, key)
                all_values = Concat<axis = 2>(old_values, value)"""
    body = CAUSAL_MASK + append + "\nmixed = Attention(value, all_keys, all_values, mask)"
    if style == "none":
        inputs, outputs = "int32[1, n] input_ids", "logits"
        body = "mixed = Attention<is_causal = 1>(value, key, value)"
    elif style == "stacked":
        inputs = inputs.replace("int64", "int32").replace("int32[batch, total]", "float[batch, t]")
        inputs, outputs = f"{inputs}, float[2, {cache[1:]} past_0", "logits, present_0"
        body = f"""old_keys = Gather(past_0, zero)
            old_values = Gather(past_0, one)
            {body}
            upper = Unsqueeze(all_keys, first)
            lower = Unsqueeze(all_values, first)
            present_0 = Concat<axis = 0>(upper, lower)"""
        pairs = {}
    elif style == "branches":  # as Optimum merges them: the second is right for one token only
        inputs += f", {separate}, bool[1] use_cache_branch"
        body = """mixed, all_keys, all_values = If(use_cache_branch) <
            else_branch = first_run () => (m, k, v) {
                k = Identity(key)
                v = Identity(value)
                m = Attention<is_causal = 1>(value, k, v)
            }, then_branch = later_run () => (m2, k2, v2) {
                k2 = Concat<axis = 2>(old_keys, key)
                v2 = Concat<axis = 2>(old_values, value)
                m2 = Attention(value, k2, v2)
            }>"""
    else:
        inputs = f"{inputs}, {separate}".replace(", n]", ", 1]" if style == "single" else ", n]")
    text = f"g ({inputs}) => ({outputs}) {{{COUNT_POSITIONS * (style == 'none')}"
    text += f"{EMBED}{body}{FINISH}}}"
    for short, name in pairs.items():
        text = text.replace(short, f'"{name}"')
    return parse(text, **WEIGHTS, **CONSTANTS)
