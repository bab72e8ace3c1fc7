"""The operators on strings, beyond ONNX's own cases."""

import random

import numpy as np
import pytest
from onnx import TensorProto

import tenon
from classical_checks import assert_refused, text
from operator_checks import I64, Node, assert_matches, f32, i64, type_number

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]

MICROSOFT = {"domain": "com.microsoft"}
WORDS = text([["a", "", "né"], ["né", "日本", "a"]])
SENTENCES = text([["the cat, the hat", ""], ["é, 日本語 ab", " , x"]])
NOTHING = text([]).reshape(0, 3)


def normalizer(words, **attributes):
    return Node("StringNormalizer", text(words), locale="C.UTF-8", **attributes)


def tokenizer(x, mark=0, mincharnum=1, **attributes):
    return Node(
        "Tokenizer", x, mark=mark, mincharnum=mincharnum, pad_value="#", **attributes, **MICROSOFT
    )


def ngrams(x, **changes):
    pool = [1, 2, 3, 1, 2, 2, 2, 3, 1, 1, 2, 3, 2, 2, 1]
    attributes = {
        "mode": "TF",
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "ngram_counts": [0, 3, 9],
        "ngram_indexes": [7, 0, 2, 1, 9, 3, 5, 4],
        **(
            {"pool_strings": [f"é{w}" for w in pool]}
            if x.dtype == object
            else {"pool_int64s": pool}
        ),
    }
    return Node("TfIdfVectorizer", x, **attributes | changes)


IDS = np.random.default_rng(0).integers(0, 4, (3, 40))
SPELLED = text([[f"é{w}" for w in row] for row in IDS])
WEIGHTS = [0.5, 2.0, 3.0, 0.25, 7.0, 1.5, 4.0, 9.0]


@pytest.mark.parametrize(
    "node",
    [
        Node("Equal", WORDS, text([["né"], ["a"]])),
        Node("Equal", NOTHING, WORDS[0]),
        Node("Equal", f32([1, np.nan, 0]), f32([1, np.nan, -0.0])),
        Node("StringConcat", WORDS[:, :1], WORDS[0]),
        Node("StringConcat", NOTHING, text("x")),
        Node("StringSplit", SENTENCES, outputs=2),
        Node("StringSplit", SENTENCES, outputs=2, maxsplit=1),
        Node("StringSplit", SENTENCES, outputs=2, delimiter=", "),
        Node("StringSplit", text(["a日b日日c日", "日"]), outputs=2, delimiter="日", maxsplit=3),
        Node("StringSplit", text(["a,b"]), outputs=2, delimiter=",", maxsplit=0),
        Node("StringSplit", text("a b"), outputs=2),
        Node("StringSplit", text(["", " "]), outputs=2),
        normalizer(["Été", "ÉTÉ", "Ⱥ𐐀z", "ПРИВЕТ"], case_change_action="LOWER"),
        normalizer([["Été", "ÉTÉ", "\u0131ⱥ𐐨z"]], case_change_action="UPPER", stopwords=["été"]),
        normalizer(["Été", "été"], stopwords=["été"], is_case_sensitive=1),
        normalizer([["a", "A"]], stopwords=["a"]),
        tokenizer(SENTENCES, tokenexp="[a-z]+"),
        tokenizer(SENTENCES, tokenexp=r"t|th|\S\S\S", mincharnum=2, mark=1),
        tokenizer(SENTENCES, tokenexp=r"\b\w|e*"),
        tokenizer(SENTENCES, tokenexp=".", mark=1),
        tokenizer(SENTENCES, tokenexp="z", mark=1),
        tokenizer(SENTENCES, separators=[""]),
        tokenizer(SENTENCES[1], separators=[",", " +", "^t"], mincharnum=2),
        tokenizer(SENTENCES, separators=["t", "h|he c"], mark=1),
        ngrams(IDS),
        ngrams(IDS[0].astype(np.int32), max_skip_count=2, min_gram_length=2),
        ngrams(SPELLED, max_skip_count=3, max_gram_length=2, mode="TFIDF", weights=WEIGHTS),
        ngrams(SPELLED[:, :5], max_skip_count=9, mode="IDF", weights=WEIGHTS),
        ngrams(IDS[:, :0]),
        Node("MurmurHash3", text(["", "a", "ab", "abc", "abcd", "日本語"]), **MICROSOFT),
        Node("MurmurHash3", WORDS, seed=42, positive=0, **MICROSOFT),
        *[
            Node("MurmurHash3", np.array([0, 3, 70000], dtype), seed=7, **MICROSOFT)
            for dtype in (np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64)
        ],
    ],
    ids=repr,
)
def test_agrees_with_onnxruntime(node, device):
    node.check(device)


def test_any_blank_splits(device):
    node = Node("StringSplit", text(["\ta\n b\r\n"]), outputs=2)
    node.check(device, text([["a", "b"]]), i64([2]))


def test_an_empty_list_of_words_becomes_one_empty_word(device):
    normalizer([]).check(device, text([""]))


def test_skips_end_with_the_row(device):
    wanted = ngrams(IDS, max_skip_count=40).run_onnxruntime()
    ngrams(IDS, max_skip_count=I64.max).check(device, *wanted)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node("StringConcat", WORDS, f32([1])), "must be string"),
        (Node("Equal", i64([1]), WORDS), "must be string"),
        (normalizer(WORDS), "one row"),
        (tokenizer(WORDS), "neither separators nor tokenexp"),
        (tokenizer(WORDS, tokenexp="a", mincharnum=0), "mincharnum"),
        (ngrams(IDS, ngram_counts=[0, 4, 9]), "ngram_counts"),
        (ngrams(IDS, ngram_counts=[0, 3, 99]), "ngram_counts"),
        (ngrams(IDS, ngram_indexes=[0, 1]), "more n-grams"),
        (ngrams(IDS, ngram_indexes=[-1] * 8), "ngram_indexes"),
        (ngrams(IDS, weights=[1.0]), "weights"),
    ],
    ids=repr,
)
def test_refuses(node, message, device):
    assert_refused(node, device, message)


# ---- Casts ----


@pytest.mark.parametrize(
    ("numbers", "spelled"),
    [
        (f32([0.3, 100, -0.0, 1e-7, 3e20, 16777216]), "0.3 100 -0 1e-07 3e+20 16777216"),
        (np.array([0.1 + 0.2, np.inf, -np.inf, np.nan]), "0.30000000000000004 INF -INF NaN"),
        (i64([I64.min, I64.max]), f"{I64.min} {I64.max}"),
        (np.array([2**64 - 1], np.uint64), str(2**64 - 1)),
        (np.array([True, False]), "1 0"),
    ],
)
def test_numbers_become_text_and_come_back(numbers, spelled, device):
    strings = text(spelled.split())
    Node("Cast", numbers, to=TensorProto.STRING).check(device, strings)
    Node("Cast", strings, to=type_number(numbers.dtype)).check(device, numbers, bounds=(0, 0))


@pytest.mark.parametrize("word", ["", "1,5", "3 apples"])
def test_text_that_is_no_number_is_an_error(word, device):
    assert_refused(Node("Cast", text(["1", word]), to=TensorProto.FLOAT), device, "not a number")


# ---- Regular expressions ----

ATOM_KINDS = [
    r"a b A é É . \. \n \x61 \x{e9} \141 \Qa.\E { a{,2} ()",
    r"\d \D \w \W \s \S [ab] [^a] [a-é] []a] [a-] [\d\s] [^\W]",
    "[[:upper:]] [[:^lower:]] [[:punct:]]",
    r"^ $ \A \z \b \B (?i) (?s) (?m) (?-i)",
]
ATOMS = [atom for kind in ATOM_KINDS for atom in kind.split()]
REPEATS = [""] * 8 + ["*", "+", "?", "*?", "{2}", "{0}", "{1,}", "{0,2}", "{1,3}?"]
MALFORMED = r"( ) [a [b-a] * a** a{2,1} a{1001} \1 \ \y \x{110000} \x1 (?=a) (?<!a) [[:no:]]"
SAMPLES = text(["", *"abAéÉ.1 \n]-{"])
SAMPLES = np.concatenate([SAMPLES, *(SAMPLES[1:7] + tail for tail in SAMPLES[1:10])])
SAMPLES = np.concatenate([SAMPLES, SAMPLES[13:] + "a", "ab" + SAMPLES[13:]])


def random_pattern(draw, depth=0):
    def piece():
        if depth < 2 and draw.random() < 0.25:
            opening = draw.choice(["(", "(?:", "(?i:", "(?sm:"])
            return f"{opening}{random_pattern(draw, depth + 1)}){draw.choice(REPEATS)}"
        atom = draw.choice(ATOMS)
        return atom if atom.startswith("(?") else atom + draw.choice(REPEATS)

    choices = range(draw.randint(1, 3))
    return "|".join("".join(piece() for _ in range(draw.randint(1, 3))) for _ in choices)


def test_random_patterns_match_as_in_re2(device):
    draw = random.Random(0)
    for _ in range(60):
        pattern = random_pattern(draw)
        for node in (
            Node("RegexFullMatch", SAMPLES, pattern=pattern),
            tokenizer(SAMPLES, tokenexp=pattern),
        ):
            assert_matches(node.run(device)[0], node.run_onnxruntime()[0], what=pattern)


def test_case_is_folded_as_in_re2(device):
    letters = text([*"\u03c3ςΣkK\u212as\u017fiIİ\u0131"])
    for pattern in "(?i)Σ", "(?i)[k-s]", "(?i)[^i]", r"(?P<name>\W)":
        Node("RegexFullMatch", letters, pattern=pattern).check(device, forms=["fixed"])


def test_matching_does_not_backtrack(device):
    node = Node("RegexFullMatch", text(["a" * 100_000, "a" * 100_000 + "b"]), pattern="(a*|a+)*b")
    node.check(device, np.array([False, True]), forms=["fixed"])


@pytest.mark.parametrize("pattern", MALFORMED.split())
def test_what_re2_refuses_is_refused(pattern, device):
    node = Node("RegexFullMatch", WORDS, pattern=pattern)
    with pytest.raises(Exception, match="Invalid regex pattern"):
        node.run_onnxruntime()
    assert_refused(node, device, "follow RE2's syntax")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(r"\pL", "lacks"), ("((a{1000}){1000}){1000}", "too large"), ("(" * 5000, "nests")],
    ids=["property", "large", "deep"],
)
def test_patterns_past_the_limits_are_refused(pattern, message, device):
    with pytest.raises(tenon.UnsupportedError, match=message):
        Node("RegexFullMatch", WORDS, pattern=pattern).run(device)
