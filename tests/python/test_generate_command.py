"""The `tenon-generate` command, run as the module that its script calls."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import tenon
from language_models import END, by_position, reciting, write

COMMAND = [sys.executable, "-m", "tenon._generate_command"]
CONFIG = {"eos_token_id": END}
CONTROLS = "a\x1b[2J\r\x9b\u202e\té"


@pytest.fixture
def run(tmp_path, device):
    def run(*words, status=0, stdout=subprocess.PIPE, **options):
        command = [*COMMAND, tmp_path, *words, "--device", device, "--threads", "1"]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, **options)
        assert result.returncode == status, result.stderr
        return result.stdout, result.stderr.decode()

    return run


def test_text_goes_out_and_the_rate_to_standard_error(tmp_path, run):
    write(tmp_path, reciting([*CONTROLS.encode(), END]), config=CONFIG)
    text, remarks = run("a")
    assert text == f"{CONTROLS}\n".encode()
    assert re.fullmatch(r"tenon-generate: read 1 tokens .* wrote 15 at [\d.]+ tokens/s\n", remarks)


def test_a_terminal_gets_no_control_characters(tmp_path, run):
    write(tmp_path, reciting([*CONTROLS.encode(), END]), config=CONFIG)
    screen, terminal = pty.openpty()
    with open(screen, "rb") as shown, open(terminal, "wb") as output:
        run("a", stdout=output)
        assert shown.readline().decode() == "a\\x1b[2J\\r\\x9b\\u202e\té\r\n"


def test_sampling_options(tmp_path, run, device):
    write(tmp_path, by_position(np.tile(-abs(np.arange(128) - 110) / 2, (30, 1))))
    options = {"temperature": 3, "top_k": 9, "top_p": 0.8, "seed": 4, "max_tokens": 25}
    text, remarks = run("a", *(f"--{key.replace('_', '-')}={x}" for key, x in options.items()))
    model = tenon.LanguageModel(tmp_path, device=device)
    assert text.decode() == "".join(tenon.generate(model, "a", **options)) + "\n"
    assert "cut short by --max-tokens" in remarks


def test_a_system_message_and_a_prompt_from_standard_input(tmp_path, run):
    template = "{% for each in messages %}{{ each.role[0] + each.content }}{% endfor %}"
    write(tmp_path, reciting(b"yes!", len("sAuB\nC")), tokenizer_config={"chat_template": template})
    from_windows = b"\xef\xbb\xbfB\r\nC\r\n"
    assert run("-", "--system", "A", "--stop", "!", input=from_windows)[0] == b"yes\n"


def test_a_failure_is_one_escaped_line(tmp_path, run):
    template = "{{ raise_exception('no\x1b[2J') }}"
    write(tmp_path, reciting([]), tokenizer_config={"chat_template": template})
    text, remarks = run("a", status=2)
    assert (text, remarks.count("\n")) == (b"", 1)
    assert remarks.endswith("refuses these messages: no\\x1b[2J\n")


def test_a_closed_pipe_ends_it_quietly(tmp_path, run):
    write(tmp_path, reciting([]))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        assert run("a", stdout=output, status=141)[1] == ""


def test_importing_tenon_needs_no_extras():
    code = "import sys, tenon; print({'tokenizers', 'jinja2', 'huggingface_hub'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
