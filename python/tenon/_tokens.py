"""Between text and tokens: a model's tokenizer with its settings, and text as it is generated."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenon import _chat, _extras
from tenon._errors import FileError, InvalidArgumentError
from tenon._model_files import ModelFiles

CONTEXT_KEYS = ["max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"]
UNFINISHED = "\ufffd"


def _load_tokenizer(files: ModelFiles) -> Any:
    tokenizers = _extras.require("tokenizers", "generate")
    text = files.read_text("tokenizer.json")
    if text is None:
        raise FileError(
            f'there is no tokenizer.json beside "{files.onnx}"; write it with transformers: '
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # It has no class of its own.
        raise files.damaged("tokenizer.json", f"is not a tokenizer ({error})") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    texts = {
        key: token.get("content") if isinstance(token, dict) else token
        for key, token in settings.items()
        if key.endswith("_token")
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}


class _Numbers:
    """The whole numbers in a model's JSON files."""

    def __init__(self, files: ModelFiles, *names: str) -> None:
        self._files = files
        self._settings = {name: files.read_json(name) for name in names}

    def find(self, *keys: str) -> list[int]:
        """Those under any of the keys, in the order of the files."""
        found = []
        for name, settings in self._settings.items():
            nested = settings.get("text_config")
            for key in keys:
                value = settings.get(key, nested.get(key) if isinstance(nested, dict) else None)
                for item in value if isinstance(value, list) else [value]:
                    if type(item) is int or (type(item) is float and item.is_integer()):
                        found.append(int(item))
                    elif item not in (None, math.inf):
                        raise self._files.damaged(name, f"has {key} {value!r}, not a whole number")
        return found


class Vocabulary:
    """A model's tokenizer, with its chat template, its stop tokens and its context's length."""

    def __init__(self, files: ModelFiles) -> None:
        self._tokenizer = _load_tokenizer(files)
        settings = files.read_json("tokenizer_config.json")
        self._template = _chat.find_template(files, settings)
        self._special = _special_tokens(files.read_json("special_tokens_map.json"))
        self._special |= _special_tokens(settings)

        numbers = _Numbers(files, "generation_config.json", "config.json", "tokenizer_config.json")
        self._start = numbers.find("bos_token_id")[:1]
        self.stop_tokens = set(numbers.find("eos_token_id"))
        if "eos_token" in self._special:
            self.stop_tokens |= self.tokens_spelled(self._special["eos_token"])
        lengths = numbers.find(*CONTEXT_KEYS, "model_max_length")
        self.context_length = next((length for length in lengths if length > 0), None)

    def tokens_spelled(self, text: str) -> set[int]:
        """The token that is exactly this text, if there is one."""
        return {self._tokenizer.token_to_id(text)} - {None}

    def special_tokens_spelled(self, text: str) -> set[int]:
        """The same, among the tokens that leave no trace in decoded text."""
        return {token for token in self.tokens_spelled(text) if not self.decode([token])}

    def is_chat(self, prompt: object, raw: bool) -> bool:
        return not isinstance(prompt, str) or (self._template is not None and not raw)

    def encode(self, prompt: str | Sequence[_chat.Message], raw: bool) -> list[int]:
        is_chat = self.is_chat(prompt, raw)
        text = self._as_chat(prompt, raw) if is_chat else str(prompt)
        check_text(text, "the prompt")
        try:  # A template writes the special tokens itself.
            tokens = self._tokenizer.encode(text, add_special_tokens=not is_chat).ids or self._start
        except Exception as error:
            raise InvalidArgumentError(f"the tokenizer cannot spell the prompt: {error}") from error
        if not tokens:
            raise InvalidArgumentError("the prompt is empty, and the model has no start token")
        return list(tokens)

    def _as_chat(self, prompt: str | Sequence[_chat.Message], raw: bool) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            raise InvalidArgumentError(
                'a prompt is text, or a list of messages such as {"role": "user", "content": "Hi"}'
            )
        if raw or self._template is None:
            cause = "raw turns it off" if raw else "this model has none"
            raise InvalidArgumentError(
                f"messages need a chat template, but {cause}; give only text"
            )
        return _chat.render(self._template, messages, self._special)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message


def check_text(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise InvalidArgumentError(f"{what} is not valid Unicode: {error}") from None


class TextStream:
    """Gives out generated text as soon as it is certain.

    A character may take several tokens, and a token's leading space depends on what came before. So
    new tokens are decoded after some old ones, whose own text is then dropped.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], before: list[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        self._old, self._old_text = before, decode(before)
        self._new: list[int] = []
        self._held = ""  # may be the start of a stop
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._new.append(token)
        text = self._new_text()
        if not text or text.endswith(UNFINISHED):
            return ""
        self._old, self._old_text, self._new = self._new, self._decode(self._new), []
        text = self._up_to_stop(self._held + text)
        undecided = (start for start in range(len(text)) if self._begins_stop(text[start:]))
        end = len(text) if self.has_stopped else next(undecided, len(text))
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        return self._up_to_stop(self._held + self._new_text())

    def _new_text(self) -> str:
        whole = self._decode(self._old + self._new)
        # A tokenizer may spoil a whole run of bytes, old ones too, if the last are not UTF-8.
        if not whole.startswith(self._old_text):
            return self._decode(self._new)
        return whole[len(self._old_text) :]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def _up_to_stop(self, text: str) -> str:
        places = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped |= bool(places)
        return text[: min(places, default=len(text))]
