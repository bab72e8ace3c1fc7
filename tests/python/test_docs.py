"""The examples in the README and the manual run as printed, and every link leads somewhere.

An example runs in an empty folder, with the files and the variables that it takes for granted.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import language_models
import tenon
from language_models import parse
from test_command import COMMAND
from tests.zoo import ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LLAMA = ROOT / "examples" / "llama_loss" / "model.onnx"

# A phrase from each example that cannot run here, and what checks it instead.
NOT_RUN = {
    "hf_hub_download": "test_real_weights.py runs it",
    "MAKER/NAME": "test_generate_files.py has a stand-in for the hub",
    "init_process_group": "it needs torchrun, as in trainer_ranks.py",
    "DistributedDataParallel": "it needs torchrun, as in torch_ranks.py",
    "ortvalue_from_numpy": "it needs a GPU, as in test_provider.py",
    "BackendTest": "test_backend.py runs ONNX's cases this way",
    "TENON_ISA=sm_": "it needs a GPU",
}

# Examples that quote the source, and where from.
QUOTED = {
    "lower_prelu": "src/onnx/ops/activations.c",
    '@rule("silu")': "python/tenon/_torch_rules_*.py",
}


def blocks(language):
    for page in PAGES:
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M):
            yield page, code


def commands():
    for page, code in blocks("sh"):
        for line in code.replace("\\\n", "").splitlines():
            if re.match(r"(\w+=\S+ )*tenon(-generate)? ", line):
                yield page, line


def runnable(examples):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for number, (page, code) in enumerate(examples)
        if not any(phrase in code for phrase in NOT_RUN | QUOTED)
    ]


# ---- What the examples take for granted. Each writes its files, and returns its variables. ----


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def regression():
    text = "g (float[rows, 3] x) => (float[rows, 4] y) { y = MatMul(x, weight) }"
    onnx.save(parse(text, weight=normal(3, 4)), "model.onnx")
    np.save("x.npy", normal(8, 3))
    np.save("y.npy", normal(8, 4))
    return {"x": normal(2, 3), "feed": {"x": normal(2, 3)}}


def open_session():
    return regression() | {"session": tenon.InferenceSession("model.onnx", device="cpu")}


def session_options():
    return {"options": onnxruntime.SessionOptions()}


def classifier():
    text = """g (float[batch, 1, 4, 4] pixel_values) => (float[batch, 10] logits) {
        flat = Flatten(pixel_values)
        logits = MatMul(flat, weight)
    }"""
    onnx.save(parse(text, weight=normal(16, 10)), "model.onnx")
    images, digits = normal(40, 1, 4, 4), np.arange(40) % 10
    files = {"cat": images[:1], "images": images, "test": images}
    for name, array in (files | {"digits": digits, "answers": digits}).items():
        np.save(name, array)
    return {"images": images, "digits": digits}


def embedding():
    text = """g (int64[batch, seq] input_ids) => (float[batch, seq, 10] logits) {
        logits = Gather(table, input_ids)
    }"""
    onnx.save(parse(text, table=normal(10, 10)), "model.onnx")
    return {}


def llama():
    Path("model.onnx").symlink_to(LLAMA)
    return {"ids": np.array([[5, 6, 7]]), "mask": np.ones((1, 3), np.int64)}


def decoder():
    text = """g (int64[1, n] input_ids,
               float[1, 3, p, 64] "past.key", float[1, 3, p, 64] "past.value")
            => (float[1, 3, t, 64] logits, "present.key", "present.value") {
        rows = Gather(table, input_ids)
        new = Transpose<perm = [0, 2, 1, 3]>(rows)
        "present.key" = Concat<axis = 2>("past.key", new)
        "present.value" = Concat<axis = 2>("past.value", new)
        logits = Mul("present.key", "present.value")
    }"""
    onnx.save(parse(text, table=normal(10, 3, 64)), "decoder.onnx")
    return {"prompt": np.array([[1, 2, 3]]), "next_token": np.array([[4]])}


def language_model():
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model = language_models.reciting([*b"Wood.", language_models.END], prompt_length=32)
    settings = {"chat_template": template, "eos_token": "</s>"}
    language_models.write(Path("my-model"), model, tokenizer_config=settings)
    return {}


def torch_module():
    import types

    import torch

    class Model(torch.nn.Embedding):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            if labels is None:
                return logits
            return types.SimpleNamespace(loss=torch.nn.functional.cross_entropy(logits, labels))

    model, ids = Model(10, 10), torch.arange(4)
    optimizer = torch.optim.SGD(model.parameters())
    return {"torch": torch, "model": model, "optimizer": optimizer, "ids": ids, "example": (ids,)}


# The first phrase that an example holds chooses its setting.
SETTINGS = {
    "torch.": torch_module,
    "add_provider(options)": session_options,
    "my-model": language_model,
    "decoder.onnx": decoder,
    "pixel_values": classifier,
    "--loss logits": classifier,
    "attention_mask": llama,
    "input_ids": embedding,
    "seq=": embedding,
    "session.": open_session,
    "": regression,
}


@pytest.fixture
def variables(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    setting = next(setting for phrase, setting in SETTINGS.items() if phrase in code)
    return {"np": np, "tenon": tenon} | setting()


# ---- The examples ----


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("code", runnable(blocks("python")))
def test_python_example(code, variables, device):
    if "torch" in variables and device != "cpu":
        pytest.skip("PyTorch would load its own CUDA libraries")
    exec(code, variables)


@pytest.mark.usefixtures("variables")
@pytest.mark.parametrize("code", runnable(commands()))
def test_command(code, device):
    program, *words = shlex.split(code, comments=True)
    if words[0] != "explain":
        words = [device if word == "cuda" else word for word in words]
    if words[0] == "bench":
        words += ["--runs", "2"]
    generate = "import sys; from tenon._generate_command import main; sys.exit(main())"
    start = {"tenon": [COMMAND], "tenon-generate": [sys.executable, "-c", generate]}[program]
    subprocess.run([*start, *words], check=True)


AROUND_A_FRAGMENT = """
#include <stdio.h>
#include <time.h>
#include <tenon/explain.h>
#include <tenon/train.h>

tenon_model *model;
tenon_device *device;
tenon_program *program;
tenon_context *context;
tenon_error error;
tenon_tensor input, inputs[3], output, loss, *batches[1];
int batch_count;

{functions}
void fragment(void) {{ {statements} }}
"""


@pytest.mark.usefixtures("variables")
@pytest.mark.parametrize("code", runnable(blocks("c")))
def test_c_example(code):
    """A whole program is run, and a fragment is compiled."""
    build = Path(COMMAND).parent
    compiler = [os.environ.get("CC", "cc"), "-Werror", f"-I{ROOT}/include", "example.c"]
    if "int main(" in code:
        Path("example.c").write_text(code)
        subprocess.run([*compiler, f"-L{build}", "-ltenon", f"-Wl,-rpath,{build}"], check=True)
        printed = subprocess.check_output("./a.out")
        assert float(printed) == pytest.approx(([1, 2, 3] @ normal(3, 4))[0], rel=1e-4)
    else:
        functions, statements = code.split("\n\n", 1) if code.startswith("static") else ("", code)
        program = AROUND_A_FRAGMENT.format(functions=functions, statements=statements)
        Path("example.c").write_text(program)
        subprocess.run([*compiler, "-fsyntax-only"], check=True)


@pytest.mark.parametrize("phrase", QUOTED)
def test_quoted_source_is_current(phrase):
    (code,) = [code for _, code in blocks("(?:c|python)") if phrase in code]
    source = "".join(path.read_text() for path in ROOT.glob(QUOTED[phrase]))
    lines = [line.strip() for line in code.splitlines() if not line.startswith("/*")]
    assert [line for line in lines if line not in source] == []


# ---- Links ----


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for address in re.findall(r"\]\(((?!https?:)[^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = address.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
