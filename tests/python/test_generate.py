"""tenon.generate: caches, sampling, stops, streaming and chat templates."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
from language_models import (
    END,
    POSITIONS,
    START,
    TURN,
    WORDS,
    attending,
    by_position,
    greedy_tokens,
    parse,
    reciting,
    word_tokenizer,
    write,
)
from operator_checks import BF16
from tests import zoo

STYLES = ["separate", "stacked", "branches", "single", "none"]


@pytest.fixture
def load(tmp_path, device):
    def load(*arguments, **settings):
        return tenon.LanguageModel(write(tmp_path, *arguments, **settings), device=device)

    return load


def finish(*arguments, **options):
    generation = tenon.generate(*arguments, **options)
    return list(generation), generation


def tokens_of(*arguments, **options):
    return finish(*arguments, **options)[1].tokens


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each run has been fed."""
    lengths, run = [], tenon.InferenceSession.run

    def counting_run(session, outputs, feed):
        lengths.append(feed["input_ids"].shape[1])
        return run(session, outputs, feed)

    monkeypatch.setattr(tenon.InferenceSession, "run", counting_run)
    return lengths


# ---- Caches ----


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_cache(load, style, fed):
    model = load(attending(style))
    for prompt in ["Hello", "a", "Hello"]:
        assert tokens_of(model, prompt, max_tokens=9) == greedy_tokens(prompt.encode(), 9)
    first_runs = {"none": [5, 6, 7], "single": [1, 1, 1]}.get(style, [5, 1, 1])
    assert fed[:3] == first_runs


@pytest.mark.parametrize("name", zoo.case_names(["llama", "gpt2"]))
def test_exported_models(load, name):
    path = zoo.generate([name.split("-")[0]]) / name / "model.onnx"
    oracle, tokens = onnxruntime.InferenceSession(path), list(b"Hello")
    caches = [each for each in oracle.get_inputs() if each.name.startswith("past")]
    empty = {c.name: np.zeros((1, c.shape[1], 0, c.shape[3]), np.float32) for c in caches}
    for _ in range(12):
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feed["position_ids"] = np.arange(len(tokens))[None]
        tokens.append(oracle.run(["logits"], feed | empty)[0][0, -1].argmax())
    assert tokens_of(load(onnx.load(path)), "Hello", max_tokens=12) == tokens[5:]


def test_a_cache_and_logits_in_bfloat16(load):
    text = """g (int64[1, n] input_ids, bfloat16[1, past, 256] past_0) => (logits, present_0) {
        new = Gather(table, input_ids)
        present_0 = Concat<axis = 1>(past_0, new)
        logits = ReduceMax(present_0, axes)
    }"""
    table = np.diag(np.arange(256)).astype(BF16)
    model = load(parse(text, table=table, axes=np.array([1])))
    assert finish(model, "azb", max_tokens=2)[0] == ["z", "z"]  # the greatest token so far


@pytest.mark.parametrize(("style", "runs"), [("separate", [512, 9, 1]), ("branches", [521, 1])])
def test_a_long_prompt_goes_in_parts_where_that_is_safe(load, fed, style, runs):
    prompt = ("abcdefghijk" * 50)[:521]
    tokens = tokens_of(load(attending(style)), prompt, max_tokens=2)
    assert (tokens, fed) == (greedy_tokens(prompt.encode(), 2), runs)


@pytest.mark.parametrize(("style", "runs"), [("separate", [5, 7]), ("branches", [5, 12])])
def test_a_longer_prompt_keeps_the_cache_where_that_is_safe(load, fed, style, runs):
    model = load(attending(style))
    finish(model, "Hello", max_tokens=1)
    assert tokens_of(model, "Hello, world", max_tokens=1) == greedy_tokens(b"Hello, world", 1)
    assert fed == runs


def test_generations_may_share_a_model(load):
    model, prompts = load(attending("separate")), ["one", "other", "o"]
    wanted = [greedy_tokens(prompt.encode(), 12) for prompt in prompts]
    generations = [tenon.generate(model, prompt, max_tokens=12) for prompt in prompts]
    while any([next(generation, None) for generation in generations]):  # noqa: C419 (each steps)
        pass
    assert [generation.tokens for generation in generations] == wanted
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda text: tokens_of(model, text, max_tokens=12), prompts)) == wanted


def test_an_interruption_after_a_run_leaves_the_model_usable(load, monkeypatch):
    model, run = load(attending("separate")), tenon.InferenceSession.run

    def interrupted_run(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    finish(model, "ab", max_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tenon.InferenceSession, "run", interrupted_run)
        finish(model, "abc")
    assert tokens_of(model, "abc", max_tokens=4) == greedy_tokens(b"abc", 4)


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ("int64[b, n] ids", "logits", 'input "input_ids"'),
        ("int64[b, 8] input_ids", "logits", "exactly 8 tokens"),
        ("int64[b, n] input_ids, float[b, 4] encoded", "logits", 'needs the input "encoded"'),
        ("int64[b, n] input_ids, float[b, p] past_0", "logits", 'no output "present_0"'),
        ("int64[b, n] input_ids, float[batch, 9] past_0", "logits, present_0", "length dynamic"),
    ],
)
def test_other_models_are_refused(load, inputs, outputs, words):
    body = "logits = Identity(table)\npresent_0 = Identity(table)"
    with pytest.raises(tenon.UnsupportedError, match=words):
        load(parse(f"g ({inputs}) => ({outputs}) {{{body}}}", table=np.zeros(1, np.float32)))


# ---- Sampling ----

SHARES = np.array([0.15, 0.5, 0.05, 0.3, 0])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, SHARES),
        ({"temperature": 2}, SHARES**0.5),
        ({"top_k": 2}, [0, 0.5, 0, 0.3, 0]),
        ({"top_k": 99, "top_p": 1}, SHARES),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        (
            {"top_k": 3, "top_p": 0.81},
            [0, 0.5, 0, 0.3, 0],
        ),  # the first two have 0.84 of what is left
        ({"temperature": 0.5, "top_p": 0.9}, [0, 0.25, 0, 0.09, 0]),
    ],
)
def test_sampling_follows_the_distribution(load, options, weights):
    with np.errstate(divide="ignore"):
        model = load(by_position([1000 + np.log(SHARES)] * POSITIONS))
    count, wanted = 400, np.divide(weights, np.sum(weights))
    seen = np.bincount(tokens_of(model, "a", max_tokens=count, seed=0, **options), minlength=5)
    assert np.all(abs(seen / count - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / count))


def test_a_seed_repeats_the_sample(load):
    model = load(by_position(np.zeros((40, 256))))
    seeds = [7, 7, 8, None, None]
    samples = [tuple(tokens_of(model, "a", max_tokens=20, temperature=1, seed=s)) for s in seeds]
    assert samples[0] == samples[1]
    assert len(set(samples)) == 4


@pytest.mark.parametrize("options", [{}, {"top_k": 2}])
def test_a_nan_is_an_error(load, options):
    with pytest.raises(tenon.Error, match="logit of nan"):
        finish(load(by_position([[1, np.nan, 2]])), "a", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 0},
        {"seed": "x"},
        {"max_tokens": 2.5},
        {"stop": ""},
        {"stop": b"x"},
        {"stop": ["\ud800"]},
    ],
)
def test_bad_options_are_refused_before_loading(tmp_path, options):
    with pytest.raises(tenon.InvalidArgumentError, match=next(iter(options))):
        tenon.generate(tmp_path, "a", **options)


# ---- Ends ----


@pytest.mark.parametrize(
    "settings",
    [
        {"config": {"eos_token_id": END}},
        {"config": {"text_config": {"eos_token_id": END}}},
        {"config": {"eos_token_id": TURN}, "generation_config": {"eos_token_id": [0, END]}},
        {"tokenizer_config": {"eos_token": "</s>"}},
        {"special_tokens_map": {"eos_token": {"content": "</s>"}}},
    ],
)
def test_the_models_stop_tokens(load, settings):
    pieces, generation = finish(load(reciting([*b"ok", END]), **settings), "a")
    assert (pieces, generation.tokens) == (["o", "k"], [*b"ok", END])
    assert generation.stop_reason == "stop"
    assert generation.tokens_per_second > 0


@pytest.mark.parametrize(
    ("stop", "pieces", "count", "reason"),
    [
        ((), "a|a|a|b|c|d", 7, "max_tokens"),
        ("aab", "a", 4, "stop"),
        (["bc", "abc"], "a|a", 5, "stop"),
        (["abd", "de"], "a|a|abc|d", 7, "max_tokens"),
        ("cd", "a|a|a|b", 7, "stop"),
        (ord("c"), "a|a|a|b", 5, "stop"),
        (["bcd", "<turn>"], "a|a|a|bc", 6, "stop"),
    ],
)
def test_the_callers_stops(load, stop, pieces, count, reason):
    seen, generation = finish(
        load(reciting([*b"aaabc", TURN, *b"d"])), "a", max_tokens=7, stop=stop
    )
    assert ("|".join(seen), len(generation.tokens), generation.stop_reason) == (
        pieces,
        count,
        reason,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"config": {"max_position_embeddings": 6}, "tokenizer_config": {"model_max_length": 1e30}},
        {"config": {"n_positions": 6}},
        {"tokenizer_config": {"model_max_length": 6}},
    ],
)
def test_the_context_is_a_limit(load, settings):
    model = load(reciting([]), **settings)
    pieces, generation = finish(model, "abcd", max_tokens=None)
    assert (pieces, generation.stop_reason) == ([".", "."], "context")
    with pytest.raises(tenon.InvalidArgumentError, match=r"has 6 tokens.*context of 6"):
        tenon.generate(model, "abcdef")


def test_an_empty_prompt_needs_a_start_token(load):
    assert tenon.generate(load(reciting([]), config={"bos_token_id": 5}), "").prompt_tokens == [5]
    with pytest.raises(tenon.InvalidArgumentError, match="empty"):
        tenon.generate(load(reciting([]), config={}), "")


# ---- Streaming ----


def test_text_comes_as_it_is_generated(load, fed):
    generation = tenon.generate(load(reciting(b"hi")), "a")
    assert (fed, generation.tokens_per_second) == ([], None)
    assert (next(generation), len(fed), generation.stop_reason) == ("h", 1, None)


@pytest.mark.parametrize("has_words", [False, True])
@pytest.mark.parametrize(
    ("script", "pieces"),
    [
        ("é日😀!".encode(), ["é", "日", "😀", "!"]),
        ("é".encode() + "日".encode()[:1], ["é", "\ufffd"]),
        ([0xE6, TURN + 30, START, 0x97, 0xA5], ["日"]),  # with tokens that have no text
    ],
)
def test_characters_are_never_split(load, has_words, script, pieces):
    tokenizer, length = (word_tokenizer(), 2) if has_words else (None, 3)
    model = load(reciting(script, length), tokenizer)
    assert finish(model, "one", max_tokens=len(script))[0] == pieces


def test_spaces_between_words(load):
    script = [WORDS["▁two"], END, WORDS["▁"], WORDS["▁one"]]
    settings = {"chat_template": "<s>{{ messages[0].content }}"}
    model = load(reciting(script, 2), word_tokenizer(), tokenizer_config=settings)
    pieces, generation = finish(model, "one", max_tokens=4, raw=True)
    assert (pieces, generation.prompt_tokens) == ([" two", " ", " one"], [START, WORDS["▁one"]])
    pieces, generation = finish(model, " one", max_tokens=4)
    assert (pieces, generation.prompt_tokens) == (["two", " ", " one"], [START, WORDS["▁one"]])


# ---- Chat templates ----

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
    {% generation %}{{ message.role }}:{{ message.content | tojson }}{% endgeneration %}<turn>
{% endfor %}
{% if add_generation_prompt and tools is none %}>{% endif %}
"""


def turn(text):
    return [*text.encode(), TURN, ord("\n")]


@pytest.mark.parametrize("place", ["text", "list", "json", "jinja"])
def test_the_chat_template(tmp_path, load, place):
    named = [{"name": "tools", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    template = {"text": TEMPLATE, "list": named}.get(place, "wrong")
    files = {"tokenizer_config": {"bos_token": "<s>", "chat_template": template}}
    if place == "json":
        files["chat_template"] = {"chat_template": TEMPLATE}
    if place == "jinja":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    model = load(reciting([]), **files)

    user, start, end = turn('user:"é<{{ 1 }}"'), [START, ord("\n")], [ord(">")]
    assert tenon.generate(model, "é<{{ 1 }}").prompt_tokens == start + user + end
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "é<{{ 1 }}"}]
    assert tenon.generate(model, messages).prompt_tokens == start + turn('system:"s"') + user + end
    assert tenon.generate(model, "a", raw=True).prompt_tokens == [ord("a")]
    with pytest.raises(tenon.InvalidArgumentError, match="refuses these messages: no tools"):
        tenon.generate(model, [{"role": "tool"}])


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_stays_in_its_sandbox(load, template, words):
    model = load(reciting([]), tokenizer_config={"chat_template": template})
    with pytest.raises(tenon.InvalidModelError, match=words):
        tenon.generate(model, "a")
    assert finish(model, "a", raw=True, max_tokens=1)[0] == ["."]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([{"role": "user", "content": "a"}], "this model has none"),
        ([1, 2], "list of messages"),
        (b"a", "list of messages"),
        (None, "list of messages"),
        ("\udcff", "not valid Unicode"),
    ],
)
def test_bad_prompts(load, prompt, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        tenon.generate(load(reciting([])), prompt)
