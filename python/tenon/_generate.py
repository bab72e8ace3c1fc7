"""Text generation with a causal language model."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

from tenon import _model_files
from tenon._chat import Message
from tenon._decoder import Decoder
from tenon._errors import InvalidArgumentError
from tenon._sampling import Sampler, check_count
from tenon._tokens import TextStream, Vocabulary, check_text

DEFAULT_MAX_TOKENS = 512


class LanguageModel:
    """A model and its tokenizer, loaded once for any number of calls of `generate`.

    Args:
        model: A folder, an ONNX file in one, or a name on the Hugging Face hub.
        file: The ONNX file within the folder or the repository, if it is not at a usual place.
        device: As for InferenceSession.
        threads: As for InferenceSession.
        precision: As for InferenceSession.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        file: str | os.PathLike[str] | None = None,
        device: str = "auto",
        threads: int | None = None,
        precision: str = "fp32",
    ) -> None:
        files = _model_files.locate(model, file)
        self._vocabulary = Vocabulary(files)
        self._decoder = Decoder(files.onnx, device=device, threads=threads, precision=precision)


class Generation:
    """What `generate` returns: an iterator over pieces of text, each computed when asked for.

    Attributes:
        prompt_tokens: The prompt's ids.
        tokens: The ids generated so far, with the one that stopped them.
        stop_reason: None until the end; then "stop", "max_tokens" or "context".
    """

    def __init__(self, prompt_tokens: list[int]) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.stop_reason: str | None = None
        self._seconds: list[float] = []  # that each token took
        self._pieces: Iterator[str] = iter(())

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def tokens_per_second(self) -> float | None:
        """The rate after the first token, which also reads the prompt. None until there are two."""
        return (len(self._seconds) - 1) / sum(self._seconds[1:]) if self._seconds[1:] else None

    def _run(
        self,
        model: LanguageModel,
        sampler: Sampler,
        stream: TextStream,
        stop_tokens: set[int],
        max_tokens: int | None,
    ) -> Iterator[str]:
        history = self.prompt_tokens.copy()
        while self.stop_reason is None:
            start = time.perf_counter()
            token = sampler.choose(model._decoder.next_logits(history))
            piece = "" if token in stop_tokens else stream.add(token)
            self._seconds.append(time.perf_counter() - start)
            history.append(token)
            self.tokens.append(token)
            if token in stop_tokens:
                self.stop_reason = "stop"
            elif len(self._seconds) == max_tokens:
                self.stop_reason = "max_tokens"
            elif len(history) == model._vocabulary.context_length:
                self.stop_reason = "context"
            if self.stop_reason:
                piece += stream.finish()
            if stream.has_stopped:
                self.stop_reason = "stop"
            if piece:
                yield piece


def _split_stops(stop: str | int | Iterable[str | int]) -> tuple[list[str], set[int]]:
    texts: list[str] = []
    tokens: set[int] = set()
    several = stop if isinstance(stop, Iterable) and not isinstance(stop, (str, bytes)) else [stop]
    for each in several:
        if isinstance(each, str) and each:
            check_text(each, "a stop")
            texts.append(each)
        elif isinstance(each, Integral):
            tokens.add(int(each))
        else:
            raise InvalidArgumentError(f"a stop is some text or a token's id, not {each!r}")
    return texts, tokens


def generate(
    model: LanguageModel | str | os.PathLike[str],
    prompt: str | Sequence[Message],
    *,
    max_tokens: int | None = DEFAULT_MAX_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: str | int | Iterable[str | int] = (),
    raw: bool = False,
) -> Generation:
    """Streams a model's answer to `prompt`, or its continuation. `"".join(...)` gives it whole.

    Args:
        model: A LanguageModel, or what to load one from, with its defaults, for this call alone.
        prompt: Text, which is a user's message if the model has a chat template; or a list of
            messages such as {"role": "user", "content": "Hello"}.
        max_tokens: The most tokens to generate. None leaves only the limit of the model's context.
        temperature: Divides the logits. 0 takes the likeliest token, and is the default unless
            `top_k` or `top_p` is given, when 1 is.
        top_k: Samples among this many of the likeliest tokens.
        top_p: Samples among the fewest tokens that together have this probability.
        seed: Makes sampling repeatable.
        stop: Texts and token ids that end the generation, as the model's own do. They are left out.
        raw: Continues the text as it stands, without the chat template.
    """
    check_count(max_tokens, 1, "max_tokens")
    sampler = Sampler(temperature, top_k, top_p, seed)
    stop_texts, stop_tokens = _split_stops(stop)
    loaded = model if isinstance(model, LanguageModel) else LanguageModel(model)
    vocabulary = loaded._vocabulary
    stop_tokens.update(vocabulary.stop_tokens, *map(vocabulary.special_tokens_spelled, stop_texts))

    tokens = vocabulary.encode(prompt, raw)
    if vocabulary.context_length is not None and len(tokens) >= vocabulary.context_length:
        raise InvalidArgumentError(
            f"the prompt has {len(tokens)} tokens, which leaves no room in the model's context of "
            f"{vocabulary.context_length}; shorten it"
        )
    # An answer starts a text of its own, while a continuation keeps the space before it.
    before = [] if vocabulary.is_chat(prompt, raw) else tokens.copy()
    stream = TextStream(vocabulary.decode, before, stop_texts)
    generation = Generation(tokens)
    generation._pieces = generation._run(loaded, sampler, stream, stop_tokens, max_tokens)
    return generation


for _public in (LanguageModel, Generation, generate):
    _public.__module__ = "tenon"
