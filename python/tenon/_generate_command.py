"""The `tenon-generate` command."""

import argparse
import io
import os
import re
import sys
from typing import Any

import tenon
from tenon._chat import Message
from tenon._generate import DEFAULT_MAX_TOKENS

# Control characters but tab and line feed, and those that change the direction of writing.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

FAILURE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
ENDINGS = {
    None: "; interrupted",
    "stop": "",
    "max_tokens": "; cut short by --max-tokens",
    "context": "; cut short by the end of the model's context",
}


def _escape(text: str) -> str:
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _note(text: str) -> None:
    print(f"tenon-generate: {_escape(text)}", file=sys.stderr)


def _parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tenon-generate",
        description="Streams text from a language model in ONNX format.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, an ONNX file in one, or a Hugging Face name")
    add("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    add("--version", action="version", version=f"%(prog)s {tenon.__version__}")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message for the chat template")
    form("--raw", action="store_true", help="continue the text, without the chat template")
    add(
        "--max-tokens",
        metavar="N",
        type=int,
        default=DEFAULT_MAX_TOKENS,
        help="the most tokens to generate (default: %(default)s)",
    )
    add("--stop", metavar="TEXT", action="append", default=[], help="end at this text; may repeat")

    add = parser.add_argument_group("sampling (default: take the likeliest token)").add_argument
    add("--temperature", metavar="T", type=float, help="divides the logits; 1 with a --top option")
    add("--top-k", metavar="K", type=int, help="sample among the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="sample among the fewest with probability P")
    add("--seed", metavar="N", type=int, help="make sampling repeatable")

    add = parser.add_argument_group("loading").add_argument
    add("--file", metavar="PATH", help="the ONNX file within MODEL, if not at a usual place")
    add("--device", metavar="NAME", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add("--threads", metavar="N", type=int, help="CPU threads (default: the cores available)")
    add("--precision", metavar="NAME", default="fp32", help="fp32 (default), tf32, bf16 or fp16")
    return parser.parse_args(words)


def _read_prompt(arguments: argparse.Namespace) -> str | list[Message]:
    text: str = arguments.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        text = text.replace("\r\n", "\n").removesuffix("\n")
    if arguments.system is None:
        return text
    return [{"role": "system", "content": arguments.system}, {"role": "user", "content": text}]


def _start(arguments: argparse.Namespace) -> tenon.Generation:
    def options(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names}

    model = tenon.LanguageModel(
        arguments.model, **options("file", "device", "threads", "precision")
    )
    choices = options("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "raw")
    return tenon.generate(model, _read_prompt(arguments), **choices)


def _summary(generation: tenon.Generation) -> str:
    rate = generation.tokens_per_second
    return (
        f"read {len(generation.prompt_tokens)} tokens in {generation._seconds[0]:.2f} s, "
        f"wrote {len(generation.tokens)}{f' at {rate:.1f} tokens/s' if rate else ''}"
    )


def _stream(generation: tenon.Generation) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    on_terminal = sys.stdout.isatty()
    try:
        for piece in generation:
            print(_escape(piece) if on_terminal else piece, end="", flush=True)
    finally:
        print(flush=True)


def main(words: list[str] | None = None) -> int:
    arguments = _parse(words)
    generation, status = None, 0
    try:
        generation = _start(arguments)
        _stream(generation)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except tenon.Error as error:
        _note(str(error))
        return FAILURE
    except OSError as error:
        # Python would otherwise try again to flush the output as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        _note(str(error))
        return FAILURE
    if generation and generation.tokens:
        _note(_summary(generation) + ENDINGS[generation.stop_reason])
    return status


if __name__ == "__main__":
    sys.exit(main())
