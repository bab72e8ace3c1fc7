"""What the passes make of the forms that exporters write, seen through `inspect`.

Every model here is also run against ONNX Runtime, so a form that is left alone is still right.
"""

import re

import numpy as np
import pytest

import tenon
from operator_checks import assert_matches, normal, whole
from text_models import check, parse

COMPOSITES = {"normalize", "softmax", "log_softmax", "cross_entropy", "attention"}

CONSTANTS = """<
    float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float eps = {0.001}, float root_two = {1.4142135}, float cubic = {0.044715},
    float root_two_over_pi = {0.7978846}, float minus_half = {-0.5}, float lowest = {-3.4028234e38},
    int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 ignored = {-100},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}, int64[1] last = {-1},
    int64[1] four = {4}, int64[1] eight = {8}, int64[1] end = {9223372036854775807},
    int64[4] pad_right = {0, 0, 0, 1}
>"""


def model_of(inputs, body, outputs="y", opset=20):
    return parse(f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}", opset)


def primitives(session, stage, feed):
    return re.findall(r"^ *%\d+.*? = (\w+)", session.inspect(stage, feed), re.MULTILINE)


def recognised(session, feed):
    return [name for name in primitives(session, "recognise", feed) if name in COMPOSITES]


def steps(model, feed):
    """The CPU's: another device may keep other heavy primitives, or finish them otherwise."""
    plan = tenon.InferenceSession(model, device="cpu").inspect("plan", feed)
    return re.findall(r"^ *step \d+: (\w+)", plan, re.MULTILINE)


@pytest.fixture
def device(device):
    if device == "reference":
        pytest.skip("the reference runs no passes")
    return device


def cases(table):
    return pytest.mark.parametrize("body", table.values(), ids=table.keys())


# ---- Norms ----

ROWS = "float[batch, seq, 8] x, float[batch, seq, 8] other, float[8] w"
# Square, so that a mean over the wrong axis, or spread along it, still has a valid shape.
ROW_FEEDS = [
    {"x": normal(*shape), "other": normal(*shape, seed=1), "w": normal(8)}
    for shape in [(8, 8, 8), (1, 8, 8)]
]
SPREAD = "m = ReduceMean(p, last)  a = Add(m, eps)  s = Sqrt(a)"
RMS_NORMS = {
    "dynamo": f"p = Pow(x, two)  {SPREAD}  r = Reciprocal(s)  n = Mul(x, r)  y = Mul(w, n)",
    "torchscript": f"""c = Cast <to = 1> (x)  p = Pow(c, two)  {SPREAD}  r = Div(one, s)
        n = Mul(c, r)  d = Cast <to = 1> (n)  y = Mul(w, d)""",
    "division": f"p = Mul(x, x)  {SPREAD}  y = Div(x, s)",
    "commuted": """p = Mul(x, x)  m = ReduceMean(p, last)  a = Add(eps, m)  s = Sqrt(a)
        r = Reciprocal(s)  y = Mul(r, x)""",
}
LAYER_NORMS = {
    "operator": "y = LayerNormalization(x, w, w)",
    "before opset 17": f"""u = ReduceMean(x, last)  c = Sub(x, u)  p = Pow(c, two)  {SPREAD}
        n = Div(c, s)  y = Mul(n, w)""",
}
NOT_NORMS = {
    "another tensor's spread": f"p = Pow(other, two)  {SPREAD}  y = Div(x, s)",
    "a product of two tensors": f"q = Abs(x)  p = Mul(q, q)  {SPREAD}  y = Div(x, s)",
    "a sum": "p = Mul(x, x)  m = ReduceSum(p, last)  a = Add(m, eps)  s = Sqrt(a)  y = Div(x, s)",
    "a wrong count": """p = Mul(x, x)  t = ReduceSum(p, last)  m = Div(t, three)  a = Add(m, eps)
        s = Sqrt(a)  y = Div(x, s)""",
    "epsilon outside": """p = Mul(x, x)  m = ReduceMean(p, last)  s = Sqrt(m)  a = Add(s, eps)
        y = Div(x, a)""",
    "twice the reciprocal": f"p = Mul(x, x)  {SPREAD}  r = Div(two, s)  y = Mul(x, r)",
    "spread along another axis": f"""p = Mul(x, x)  {SPREAD}  t = Transpose <perm = [0, 2, 1]> (s)
        y = Div(x, t)""",
}


@cases(RMS_NORMS | LAYER_NORMS)
def test_recognises_norms(device, body):
    text = check(model_of(ROWS, body), device, *ROW_FEEDS).inspect("recognise", ROW_FEEDS[0])
    assert text.count("= normalize") == 1
    assert "= reduce" not in text
    assert ("centered" in text) == (body in LAYER_NORMS.values())


@cases(NOT_NORMS)
def test_leaves_what_only_resembles_a_norm(device, body):
    assert recognised(check(model_of(ROWS, body), device, *ROW_FEEDS), ROW_FEEDS[0]) == []


def test_a_mean_over_another_axis_is_not_a_norm_s_centre(device):
    body = f"u = ReduceMean(x, second)  c = Sub(x, u)  p = Mul(c, c)  {SPREAD}  y = Div(c, s)"
    text = check(model_of(ROWS, body), device, *ROW_FEEDS).inspect("recognise", ROW_FEEDS[0])
    assert "= normalize" in text
    assert "centered" not in text


def test_a_norm_s_parts_may_be_outputs(device):
    model = model_of(ROWS, LAYER_NORMS["before opset 17"], "y, u, s")
    assert recognised(check(model, device, *ROW_FEEDS), ROW_FEEDS[0]) == ["normalize"]


# ---- Softmax and the loss ----

SHIFTED = "m = ReduceMax(x, last)  d = Sub(x, m)  e = Exp(d)"
NOT_SOFTMAXES = {
    "no maximum": "e = Exp(x)  s = ReduceSum(e, last)  y = Div(e, s)",
    "two axes": f"{SHIFTED}  s = ReduceSum(e, second)  y = Div(e, s)",
    "another numerator": f"{SHIFTED}  s = ReduceSum(e, last)  f = Exp(x)  y = Div(f, s)",
    "no shift outside the logarithm": f"""{SHIFTED}  s = ReduceSum(e, last)  l = Log(s)
        y = Sub(x, l)""",
}


@pytest.mark.parametrize(
    ("ending", "name"), [("y = Div(e, s)", "softmax"), ("l = Log(s)  y = Sub(d, l)", "log_softmax")]
)
def test_recognises_softmax(device, ending, name):
    model = model_of(ROWS, f"{SHIFTED}  s = ReduceSum(e, last)  {ending}")
    assert recognised(check(model, device, *ROW_FEEDS), ROW_FEEDS[0]) == [name]


@cases(NOT_SOFTMAXES)
def test_leaves_what_only_resembles_softmax(device, body):
    assert recognised(check(model_of(ROWS, body), device, *ROW_FEEDS), ROW_FEEDS[0]) == []


LOGITS = "float[batch, seq, 8] x, int64[batch, seq] labels"
LOSS_FEED = {"x": normal(2, 5, 8), "labels": np.abs(whole(2, 5, dtype=np.int64))}
NEXT_TOKENS = """padded = Pad(labels, pad_right, ignored)  next = Slice(padded, second, end, second)
    flat = Reshape(next, last)  shape = Concat <axis = 0> (last, eight)  rows = Reshape(x, shape)"""
LOSSES = {
    "dynamo": "y = SoftmaxCrossEntropyLoss <ignore_index = -100> (rows, flat)",
    "torchscript": """p = LogSoftmax <axis = 1> (rows)
        y = SoftmaxCrossEntropyLoss <ignore_index = -100> (p, flat)""",
    "likelihood": """p = LogSoftmax <axis = 1> (rows)
        y = NegativeLogLikelihoodLoss <ignore_index = -100> (p, flat)""",
}


@cases(LOSSES)
def test_recognises_the_loss(device, body):
    session = check(model_of(LOGITS, f"{NEXT_TOKENS}  {body}"), device, LOSS_FEED)
    assert recognised(session, LOSS_FEED) == ["cross_entropy"]
    plan = session.inspect("plan", LOSS_FEED)
    assert not re.search(r"float32\[.*, 8\] slot", plan), "the log-probabilities are stored"


@pytest.mark.parametrize("loss", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_log_softmax_over_another_axis_is_not_part_of_the_loss(device, loss):
    body = f"p = LogSoftmax <axis = 0> (rows)  y = {loss} <ignore_index = -100> (p, flat)"
    session = check(model_of(LOGITS, f"{NEXT_TOKENS}  {body}"), device, LOSS_FEED)
    assert recognised(session, LOSS_FEED)[0] == "log_softmax"


# ---- Attention ----

HEADS = """float[batch, 4, seq, 8] q, float[batch, 4, total, 8] k, float[batch, 4, total, 8] v,
    bool[batch, 1, seq, total] mask, float[1, 4, seq, total] bias"""


def heads_feed(batch, seq, total, hides_a_row):
    mask = whole(batch, 1, seq, total, dtype=bool)
    mask[..., 0] = True
    mask[0, 0, 0] &= not hides_a_row
    k, v = (normal(batch, 4, total, 8, seed=seed) for seed in (1, 2))
    bias = normal(1, 4, seq, total)
    return {"q": normal(batch, 4, seq, 8), "k": k, "v": v, "mask": mask, "bias": bias}


HEAD_FEEDS = [heads_feed(2, 5, 7, True), heads_feed(1, 1, 9, False), heads_feed(3, 6, 6, False)]
TURNED = "kt = Transpose <perm = [0, 1, 3, 2]> (k)"
TURNED_BY_DYNAMO = """ks = Shape(k)  lead = Slice(ks, first, third)
    n = Shape <start = 2, end = 3> (k)
    s3 = Concat <axis = 0> (last, n, eight)  k3 = Reshape(k, s3)
    t3 = Transpose <perm = [0, 2, 1]> (k3)  s4 = Concat <axis = 0> (lead, eight, n)
    kt = Reshape(t3, s4)"""
PRODUCT = f"{TURNED}  s = MatMul(q, kt)"
HIDDEN = "hidden = Log(zero)"
GUARDED = "w = Softmax(masked)  bad = IsNaN(w)  p = Where(bad, zero, w)  y = MatMul(p, v)"
SCALED = "qs = Mul(q, half)  kts = Mul(kt, half)  s = MatMul(qs, kts)"
ADD_MASK = "m = Where(mask, zero, hidden)  masked = Add(s, m)"
ATTENTIONS = {
    "torchscript": f"{TURNED}  {SCALED}  {HIDDEN}  {ADD_MASK}  {GUARDED}",
    "dynamo": f"{TURNED_BY_DYNAMO}  {SCALED}  {HIDDEN}  {ADD_MASK}  {GUARDED}",
    "a finite mask": f"{TURNED}  {SCALED}  hidden = Identity(lowest)  {ADD_MASK}  {GUARDED}",
    "no mask": f"{TURNED}  {SCALED}  p = Softmax(s)  y = MatMul(p, v)",
    "t5": f"""{PRODUCT}  m = Where(mask, zero, lowest)  b = Add(s, bias)  masked = Add(b, m)
        p = Softmax(masked)  y = MatMul(p, v)""",
    "masked_fill": f"""{PRODUCT}  d = Div(s, three)  {HIDDEN}  masked = Where(mask, d, hidden)
        {GUARDED}""",
    "scaled after the bias": f"{PRODUCT}  b = Add(bias, s)  masked = Mul(half, b)  {GUARDED}",
}
NOT_ATTENTIONS = {
    "softmax over the queries": f"{PRODUCT}  p = Softmax <axis = 2> (s)  y = MatMul(p, v)",
    "a negative scale": f"{PRODUCT}  masked = Mul(s, minus_half)  {GUARDED}",
    "a factor for each score": f"{PRODUCT}  masked = Mul(s, bias)  {GUARDED}",
    "a mask that selects a number": f"{PRODUCT}  masked = Where(mask, s, one)  {GUARDED}",
    "the scores subtracted": f"{PRODUCT}  masked = Sub(bias, s)  {GUARDED}",
    "NaN replaced by one": f"""{PRODUCT}  {HIDDEN}  {ADD_MASK}  w = Softmax(masked)  bad = IsNaN(w)
        p = Where(bad, one, w)  y = MatMul(p, v)""",
    "a mask after the softmax": f"""{PRODUCT}  w = Softmax(s)  p = Where(mask, w, zero)
        y = MatMul(p, v)""",
}


@cases(ATTENTIONS)
def test_recognises_attention(device, body):
    model = model_of(HEADS, body)
    session = check(model, device, *HEAD_FEEDS)
    for feed in HEAD_FEEDS:
        assert recognised(session, feed) == ["attention"]
        assert "matmul" not in primitives(session, "recognise", feed)
        assert steps(model, feed).count("attention") == 1
    plan = tenon.InferenceSession(model, device="cpu").inspect("plan", HEAD_FEEDS[0])
    # T5's mask is added to the bias of each head, so it is converted once and kept.
    kept = ["batch, 1, seq, total"] * (body == ATTENTIONS["t5"])
    assert re.findall(r"\[(.*seq, total)\] slot", plan) == kept


@cases(NOT_ATTENTIONS)
def test_leaves_what_only_resembles_attention(device, body):
    session = check(model_of(HEADS, body), device, *HEAD_FEEDS)
    assert recognised(session, HEAD_FEEDS[0]) == ["softmax"]


def test_a_wholly_masked_row_is_nan_without_the_exporter_s_guard(device):
    body = f"{PRODUCT}  {HIDDEN}  {ADD_MASK}  p = Softmax(masked)  y = MatMul(p, v)"
    session = check(model_of(HEADS, body), device, *HEAD_FEEDS)
    assert recognised(session, HEAD_FEEDS[0]) == ["attention"]
    assert np.isnan(session.run(None, HEAD_FEEDS[0])[0][0, :, 0]).all()


def test_attention_s_weights_may_be_an_output(device):
    check(model_of(HEADS, ATTENTIONS["torchscript"], "y, p"), device, *HEAD_FEEDS)


def test_repeated_key_heads_are_not_copied(device):
    inputs = "float[batch, 4, seq, 8] q, float[batch, 2, total, 8] shared"
    body = f"""b = Shape <end = 1> (shared)  tail = Shape <start = 2> (shared)
        wide = Concat <axis = 0> (b, third, third, tail)  joined = Concat <axis = 0> (b, four, tail)
        u = Unsqueeze(shared, third)  e = Expand(u, wide)  k = Reshape(e, joined)
        {PRODUCT}  p = Softmax(s)  o = MatMul(p, k)  y = Transpose <perm = [0, 2, 1, 3]> (o)"""
    model, feed = model_of(inputs, body), {"q": normal(2, 4, 5, 8), "shared": normal(2, 2, 7, 8)}
    check(model, device, feed)
    assert steps(model, feed) == ["attention"]


# ---- Shape arithmetic ----

SHAPE_CHAINS = {
    "torchscript's reshape": """s = Shape(x)  b = Gather(s, i0)  n = Gather(s, i1)
        d = Gather(s, i2)
        h = Div(d, i2)  c = Cast <to = 7> (h)  ub = Unsqueeze(b, first)  un = Unsqueeze(n, first)
        uh = Unsqueeze(c, first)  t = Concat <axis = 0> (ub, un, last, uh)  r = Reshape(x, t)""",
    "dynamo's reshape": """b = Shape <end = 1> (x)  n = Shape <start = 1, end = 2> (x)
        sb = Squeeze(b)
        sn = Squeeze(n)  m = Mul(sb, sn)  um = Reshape(m, last)  t = Concat <axis = 0> (um, last)
        r = Reshape <allowzero = 1> (x, t)""",
    "torchscript's expand": """s = Shape <end = 2> (x)  c = Concat <axis = 0> (s, last)
        t = Reshape(c, last)  n = Shape(t)  ones = ConstantOfShape <value = int64[1] {1}> (n)
        negative = Mul(ones, last)  keeps = Equal(t, negative)  e = Where(keeps, ones, t)
        r = Expand(w, e)""",
    "dynamo's broadcast shape": "m = Max(x, other)  s = Shape(m)  r = Expand(w, s)",
    "a slice to a length": """n = Shape <start = 1, end = 2> (other)  less = Sub(n, second)
        r = Slice(x, first, less, second)""",
}


@cases(SHAPE_CHAINS)
def test_shape_arithmetic_vanishes(device, body):
    model = model_of(ROWS, f"{body}  y = Identity(r)")
    feeds = [
        {"x": normal(batch, seq, 8), "other": normal(batch, seq, 8), "w": normal(8)}
        for batch, seq in [(2, 5), (3, 3), (7, 40)]
    ]
    session = check(model, device, *feeds)
    assert set(primitives(session, "simplify", feeds[0])) <= {"input", "view", "reshape"}
    assert steps(model, feeds[0]) == ["kernel"]
    assert session.variant_count == 1


# ---- Fusion ----

ONE_KERNEL = {
    "softmax": "y = Softmax(x)",
    "softmax of a masked, scaled input": "a = Mul(x, half)  b = Add(a, w)  y = Softmax(b)",
    "softmax over a middle axis": "y = Softmax <axis = 1> (x)",
    "layer norm of a sum": "s = Add(x, other)  y = LayerNormalization(s, w, w)",
    "a sum with an rms norm": f"""p = Pow(x, two)  {SPREAD}  r = Reciprocal(s)  n = Mul(x, r)
        g = Mul(w, n)  y = Add(g, other)""",
    "rotary embedding": """low = Slice(x, first, four, last)  high = Slice(x, four, end, last)
        minus = Neg(high)  turned = Concat <axis = -1> (minus, low)  a = Mul(x, other)
        b = Mul(turned, w)  y = Add(a, b)""",
}
ACTIVATIONS = {
    "dynamo's gelu": "y = Gelu(h)",
    "torchscript's gelu": """d = Div(h, root_two)  e = Erf(d)  a = Add(e, one)  m = Mul(h, a)
        y = Mul(m, half)""",
    "gpt2's gelu": """c = Pow(h, three)  k = Mul(c, cubic)  s = Add(h, k)
        u = Mul(s, root_two_over_pi)
        t = Tanh(u)  a = Add(t, one)  m = Mul(h, half)  y = Mul(m, a)""",
    "silu": "s = Sigmoid(h)  y = Mul(h, s)",
    "a residual": "y = Add(h, x)",
}


@cases(ONE_KERNEL)
def test_is_one_kernel(device, body):
    model = model_of(ROWS, body)
    check(model, device, *ROW_FEEDS)
    assert [steps(model, feed) for feed in ROW_FEEDS] == [["kernel"]] * len(ROW_FEEDS)


@cases(ACTIVATIONS)
def test_a_matmul_finishes_its_own_result(device, body):
    model = model_of(f"{ROWS}, float[8, 8] matrix", f"p = MatMul(x, matrix)  h = Add(w, p)  {body}")
    feeds = [feed | {"matrix": normal(8, 8)} for feed in ROW_FEEDS]
    check(model, device, *feeds)
    assert [steps(model, feed) for feed in feeds] == [["matmul"]] * len(feeds)


@pytest.mark.parametrize(
    ("disabled", "stage"), [("simplify", "simplify"), ("recognise", "recognise"), ("fuse", "plan")]
)
def test_each_pass_can_be_turned_off(device, disabled, stage):
    model, feed = model_of(ROWS, RMS_NORMS["dynamo"]), ROW_FEEDS[0]
    usual = check(model, device, feed)
    plain = tenon.InferenceSession(model, device=device, disable=disabled)
    assert plain.inspect(stage, feed) != usual.inspect(stage, feed)
    assert_matches(plain.run(None, feed)[0], usual.run(None, feed)[0])
