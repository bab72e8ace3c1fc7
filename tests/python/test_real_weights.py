"""Published models from the Hugging Face hub, on real text, against ONNX Runtime."""

import json
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

import tenon
from hub_files import download
from tests import zoo
from tests.zoo.data_sets import assert_close

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "A tenon is the tongue of wood that fits into a mortise.",
    "Yes.",
    "Der Zapfen passt genau in das Loch, ganz ohne Leim.",
    "The joint has held up barns, ships and temples for some seven thousand years. " * 6,
]


@pytest.fixture(scope="module")
def minilm():
    return download(MINILM, "onnx/model.onnx", "tokenizer.json")


def test_minilm_embeds_text(minilm, device):
    path, tokenizer_path = minilm
    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.enable_padding()
    session = tenon.InferenceSession(path, device=device, strict=True)
    oracle = onnxruntime.InferenceSession(path)
    for texts in [TEXTS, *([text] for text in TEXTS)]:
        encodings = tokenizer.encode_batch(texts)
        feed = {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }
        assert_close(session.run(None, feed)[0], oracle.run(None, feed)[0], f"states of {texts}")


@pytest.mark.usefixtures("minilm")
def test_the_readme_example_prints_what_it_says(capsys):
    blocks = re.findall(r"```python\n(.*?)```", (zoo.ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if MINILM in block]
    exec(code, {})
    assert code.rstrip().endswith(f"# {capsys.readouterr().out.strip()}")


def decode_greedily(session, prompt, steps):
    """Yields each step's logits. The session is fed its own cache and its own choices."""
    cache = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
        if value.name.startswith("past_key_values")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    tokens, past = np.array([prompt]), 0
    for _ in range(steps):
        total = past + tokens.shape[1]
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
        }
        logits, *present = session.run(wanted, feed | cache)
        yield logits
        cache = dict(zip(cache, present, strict=True))
        tokens, past = logits[:, -1:].argmax(-1), total


def test_smollm2_answers_a_question(device):
    tokenizer_path, *_ = download(zoo.SMOLLM2, "tokenizer.json", "config.json", "model.safetensors")
    tokenizer = Tokenizer.from_file(tokenizer_path)
    path = zoo.generate(["smollm2"], ["torchscript"], "full") / "smollm2-torchscript" / "model.onnx"
    chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer.encode(chat).ids

    session = tenon.InferenceSession(path, device=device, strict=True)
    ours = list(decode_greedily(session, prompt, steps=7))
    theirs = decode_greedily(onnxruntime.InferenceSession(path), prompt, steps=7)
    for step, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        assert_close(got, want, f"logits of step {step}")
    answer = tokenizer.decode([logits[0, -1].argmax() for logits in ours])
    assert answer == "The capital of France is Paris."


# It runs in a process of its own, as PyTorch would disturb this one.
TRANSFORMERS_SCRIPT = """
import json, sys, torch, transformers as hf

name, chats, count = json.loads(sys.argv[1])
tokenizer = hf.AutoTokenizer.from_pretrained(name)
model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
for chat in chats:
    feed = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = feed["input_ids"][0].tolist()
    tokens = model.generate(**feed, do_sample=False, max_new_tokens=count)[0].tolist()
    tokens = tokens[len(prompt) :]
    print(json.dumps([prompt, tokens, tokenizer.decode(tokens, skip_special_tokens=True)]))
"""


@pytest.mark.extra
def test_smollm2_generates_what_transformers_does(tmp_path, device):
    names = ["tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"]
    *settings, _ = download(zoo.SMOLLM2, *names, "model.safetensors")
    path = zoo.generate(["smollm2"], ["torchscript"], "full") / "smollm2-torchscript" / "model.onnx"
    for name, target in zip([*names, "model.onnx"], [*settings, path], strict=True):
        (tmp_path / name).symlink_to(target)
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [
            {"role": "system", "content": "You translate into Chinese."},
            {"role": "user", "content": "你好，世界 😀"},  # noqa: RUF001
        ],
    ]
    job = json.dumps([zoo.SMOLLM2, chats, 32])
    answers = subprocess.check_output([sys.executable, "-c", TRANSFORMERS_SCRIPT, job], text=True)

    model = tenon.LanguageModel(tmp_path, device=device)
    for chat, answer in zip(chats, answers.splitlines(), strict=True):
        generation = tenon.generate(model, chat, max_tokens=32)
        text = "".join(generation)
        assert [generation.prompt_tokens, generation.tokens, text] == json.loads(answer)
