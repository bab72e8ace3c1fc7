"""Loops, sequences of any length, optionals and functions, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
from gradient_checks import Slopes, real
from operator_checks import i64, normal
from standard_cases import assert_same

HEADER = '<ir_version: 10, opset_import: ["" : {}, "own" : 1]>'
CONSTANTS = """
    zero = Constant<value_int = 0>() one = Constant<value_int = 1>() two = Constant<value_int = 2>()
    back = Constant<value_int = -1>() yes = Constant<value = bool {1}>()
    first = Constant<value_ints = [0]>() half = Constant<value_float = 0.5>()
"""


def model_of(signature, body, functions="", opset=18):
    text = (
        f"{HEADER.format(opset)} g {signature} {{ {CONSTANTS * (opset > 11)} {body} }} {functions}"
    )
    return onnx.parser.parse_model(text).SerializeToString()


def check(model, device, *feeds, most_variants=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    oracle = onnxruntime.InferenceSession(model, options)
    for name in device, "reference":
        session = tenon.InferenceSession(model, device=name, strict=True)
        for feed in feeds:
            for got, want in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
                assert_same(got, want, 1e-5, 1e-6)
        assert session.variant_count <= (most_variants or len(feeds))


def trips(*counts, x=None):
    return [{"n": i64(count), "x": normal(2, 3) if x is None else x} for count in counts]


def loop(carried, body, results, limit="n", condition="yes"):
    """`carried` maps the first values to their declarations inside the body."""
    inputs = ", ".join(["int64 i", "bool going", *carried.values()])
    outputs = ", ".join(["bool on", *results.values()])
    graph = f"b ({inputs}) => ({outputs}) {{ {body} }}"
    return f"{', '.join(results)} = Loop<body = {graph}>({', '.join([limit, condition, *carried])})"


SIGNATURE = "(int64 n, float[r, c] x) => (float[?, ?] y)"
STACKING = "(int64 n, float[r, c] x) => (float[?, ?] y, float[?, ?, ?] all)"
V, NEXT = {"x": "float[?, ?] v"}, {"y": "float[?, ?] w"}
STACK = NEXT | {"all": "float[?, ?] each"}
ON = "on = Identity(going) "


# ---- Loops ----


def test_a_counted_loop_is_one_plan_for_any_count(device):
    body = ON + "k = Cast<to = 1>(i) s = Sin(v) w = Add(s, k) each = Neg(v)"
    check(model_of(STACKING, loop(V, body, STACK)), device, *trips(3, 1, 40), most_variants=1)


@pytest.mark.parametrize("limit", ["n", '""'])
def test_a_loop_ends_on_its_condition(device, limit):
    body = """w = Mul(v, half) each = Identity(w) a = Abs(w) top = ReduceMax<keepdims = 0>(a)
        on = Greater(top, half)"""
    feeds = [*trips(99, 2, x=normal(2, 3) * 1e4), *trips(99, 2**63 - 1)]
    check(model_of(STACKING, loop(V, body, STACK, limit)), device, *feeds, most_variants=1)


def test_a_loop_that_does_not_start(device):
    body = "start = Greater(n, two) " + loop(V, ON + "w = Exp(v)", NEXT, "two", "start")
    check(model_of(SIGNATURE, body), device, *trips(0, 5))
    check(model_of(SIGNATURE, loop(V, ON + "w = Exp(v)", NEXT)), device, *trips(0, -4))


@pytest.mark.parametrize(
    "step",
    [
        "s = Sin(x) w = Concat<axis = 0>(v, s)",
        "s = Sin(x) w = Concat<axis = 1>(s, v)",
        "m = ReduceMean(v, first) w = Concat<axis = 0>(v, m)",
        "w = Transpose(v)",
        "a = Constant<value_ints = [1]>() z = Constant<value_ints = [99]>() w = Slice(v, a, z)",
    ],
)
def test_a_carried_value_changes_its_shape(device, step):
    feeds = trips(3, 0, 1, 70, 4)
    check(model_of(SIGNATURE, loop(V, ON + step, NEXT)), device, *feeds, most_variants=1)


def test_values_change_places_and_sizes_at_once(device):
    carried, results = V | {"t": "float[?, ?] u"}, NEXT | {"z": "float[?, ?] q"}
    body = "t = Concat<axis = 0>(x, x) " + loop(
        carried, ON + "w = Concat<axis = 0>(u, v) q = Neg(v)", results
    )
    check(model_of(SIGNATURE[:-1] + ", float[?, ?] z)", body), device, *trips(0, 1, 2, 7))


def test_only_the_final_shape_is_read(device):
    grow = loop(V, ON + "w = Concat<axis = 0>(v, x)", {"grown": "float[?, ?] w"})
    check(model_of(SIGNATURE, grow + " s = Shape(grown) y = Expand(half, s)"), device, *trips(3))


def test_a_carried_value_that_nothing_reads(device):
    body = ON + "w = Neg(v) other = Abs(z)"
    looped = loop(V | {"start": "float[5] idle"}, body, NEXT | {"unread": "float[5] other"}, "two")
    model = model_of("(float[r, c] x, float[5] z) => (float[?, ?] y)", "start = Exp(z) " + looped)
    check(model, device, {"x": normal(2, 3), "z": normal(5)})


def test_nested_loops_that_grow(device):
    inner = loop(
        {"v": "float[?, ?] u"}, ON + "q = Concat<axis = 0>(u, x)", {"m": "float[?, ?] q"}, "i"
    )
    inner = inner.replace("int64 i", "int64 j").replace("going", "still").replace("on ", "more ")
    outer = loop(V, ON + inner.replace("bool on", "bool more") + " w = Sin(m)", NEXT)
    check(model_of(SIGNATURE, outer), device, *trips(4, 0, 6))


def test_growing_loops_that_are_nested_deeply():
    text = "w0 = Concat<axis = 0>(v0, x)"
    for k in range(20):
        body = f"b (int64 i{k}, bool on{k}, v{k}) => (on{k}, w{k}) {{ {text} }}"
        text = f"w{k + 1} = Loop<body = {body}>(n, yes, v{k + 1})"
    model = model_of(SIGNATURE, f"v20 = Identity(x) {text} y = Identity(w20)")
    (feed,) = trips(1)
    (y,) = tenon.InferenceSession(model, "cpu").run(None, feed)
    np.testing.assert_array_equal(y, np.concatenate([feed["x"]] * 2))
    assert tenon.explain(model, "cpu").verdict == "runs"


def test_a_stack_whose_shape_comes_from_the_body(device):
    body = (
        ON
        + """w = Identity(v) size = Shape(v) f = Cast<to = 1>(size) g = Add(f, z)
        ends = Cast<to = 7>(g) starts = Sub(size, size) each = Slice(v, starts, ends)"""
    )
    steady = "z = Constant<value_float = -1.0>() a = ReduceMax<keepdims = 0>(x) "
    check(model_of(STACKING, steady + loop(V, body, STACK)), device, *trips(3, 1))
    unsteady = loop(V, body.replace("g = Add(f, z)", "z = Cast<to = 1>(i) g = Sub(f, z)"), STACK)
    with pytest.raises(tenon.InvalidArgumentError, match="scan output of one shape"):
        tenon.InferenceSession(model_of(STACKING, unsteady), device).run(None, trips(2)[0])


@pytest.mark.parametrize(
    ("body", "limit", "words"),
    [
        (ON + "w = Unsqueeze(v, first)", "n", "one type and one rank"),
        (ON + "w = Cast<to = 7>(v)", "n", "comes round as int64"),
        (ON + "w = Neg(v)", '""', "never ends"),
        ("on = Identity(one) w = Neg(v)", "n", "must be bool"),
    ],
)
def test_loop_refusals(device, body, limit, words):
    with pytest.raises(tenon.Error, match=words):
        session = tenon.InferenceSession(model_of(SIGNATURE, loop(V, body, NEXT, limit)), device)
        session.run(None, trips(2)[0])


@pytest.mark.slow_on_gpu
def test_a_counted_loop_has_a_gradient_and_another_says_why_not(device):
    def doubled(text):
        return text.replace("float[", "double[")

    feed = trips(3, x=real(2, 3))[0]
    counted = loop(V, ON + "s = Sin(v) w = Mul(s, x) each = Cos(w)", STACK)
    model = model_of(doubled(STACKING), doubled(counted))
    Slopes(model, feed).check_tape(model, feed, device)
    model = model_of(doubled(SIGNATURE), doubled(loop(V, ON + "w = Concat<axis = 0>(v, x)", NEXT)))
    with pytest.raises(tenon.UnsupportedError, match=r'"y" \(Loop\).*has no gradient'):
        Slopes(model, feed).check_tape(model, feed, device)


@pytest.mark.parametrize("limit", ["n", "rows"])
def test_a_body_that_does_not_fit_is_an_error_only_if_it_runs(device, limit):
    body = ON + "w = Neg(v) each = Reshape(v, square)"
    start = (
        """square = Constant<value_ints = [2, 2]>() shape = Shape(x) rows = Gather(shape, zero)"""
    )
    model = model_of(STACKING, start + loop(V, body, NEXT | {"all": "float[2, 2] each"}, limit))
    skipping = trips(0, x=normal(0, 3)) + trips(0) * (limit == "n")
    check(model, device, *skipping, *trips(2, x=normal(2, 2)))
    session = tenon.InferenceSession(model, device)
    session.run(None, skipping[-1])
    with pytest.raises(tenon.InvalidArgumentError, match=r'"each" \(Reshape\).*number of elements'):
        session.run(None, trips(1)[0])


def test_a_loop_over_the_pieces_of_an_empty_tensor(device):
    start = "list = SplitToSequence(x) length = SequenceLength(list) "
    body = ON + "each = SequenceAt(list, i) w = Add(v, each)"
    text = start + loop(V, body, NEXT | {"all": "float[1, 3] each"}, "length")
    check(model_of(STACKING, text), device, *trips(0, x=normal(0, 3)), *trips(0))


def test_pieces_of_a_short_axis_whose_size_comes_from_data(device):
    text = """bound = Min(n, two) end = Unsqueeze(bound, first) top = Slice(x, first, end)
        list = SplitToSequence(top) y = SequenceAt(list, back)"""
    check(model_of("(int64 n, float[2, 3] x) => (float[1, 3] y)", text), device, *trips(1, 2))


def test_a_result_is_not_written_before_its_size_is_checked(device):
    text = """places = NonZero(x) six = Constant<value_ints = [2, 3]>()
        real = Cast<to = 1>(places) y = Reshape(real, six)"""
    model = model_of("(float[n] x) => (float[2, 3] y)", text)
    check(model, device, {"x": normal(6)})
    with pytest.raises(tenon.InvalidArgumentError, match="number of elements"):
        tenon.InferenceSession(model, device).run(None, {"x": normal(100_000)})


@pytest.mark.slow_on_gpu
@pytest.mark.filterwarnings("ignore:.*no GPU kernel")
def test_host_work_in_a_loop_holds_nothing_for_each_trip(device, monkeypatch):
    body = ON + "w = Cast<to = 1>(x)"
    model = model_of(
        "(int64 n, string[1, 1] x, float[1, 1] z) => (float[1, 1] y)", loop({"z": "v"}, body, NEXT)
    )
    opened, peaks = tenon._core.open_device(device, "1"), []
    monkeypatch.setattr(tenon._core, "open_device", lambda *_: opened)
    session = tenon.InferenceSession(model, device)
    for count in 2, 500:
        session.run(None, {"n": i64(count), "x": np.array([["2"]], object), "z": normal(1, 1)})
        peaks.append(tenon._core.peak_bytes(opened))
    assert 0 < peaks[1] < 2 * peaks[0]


def test_scan_with_lengths(device):
    body = """last, all = Scan<num_scan_inputs = 1, directions = [1],
        body = b (float[2] s, float[2] e) => (float[2] t, float[2] u) { t = Add(s, e) u = Neg(t) }
        >(lengths, start, x)"""
    signature = "(int64[3] lengths, float[3, 2] start, float[3, 4, 2] x)"
    model = model_of(signature + " => (float[3, 2] last, float[3, 4, 2] all)", body, opset=8)
    check(model, device, {"lengths": i64([4, 1, 3]), "start": normal(3, 2), "x": normal(3, 4, 2)})


def test_branches_of_different_ranks(device):
    body = """y = If(c) <then_branch = t () => (float[?] a) { a = Identity(x) },
        else_branch = e () => (float b) { b = ReduceSum<keepdims = 0>(x) }>"""
    session = tenon.InferenceSession(model_of("(bool c, float[3] x) => (y)", body), device)
    for choice, want in (True, [1, 2, 3]), (False, 6):
        assert session.run(None, {"c": choice, "x": [1, 2, 3]})[0].tolist() == want


# ---- Sequences ----

LIST, MORE = {"none": "seq(float[?, ?]) s"}, {"list": "seq(float[?, ?]) t"}
ROWS = "k = Cast<to = 1>(i) e = Add(x, k) "


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("place", ["", ", zero"])
@pytest.mark.parametrize(("axis", "new"), [(0, 0), (1, 0), (0, 1), (1, 1), (-1, 1)])
def test_a_list_that_a_loop_builds(device, place, axis, new):
    build = loop(LIST, ON + ROWS + f"t = SequenceInsert(s, e{place})", MORE)
    body = f"""none = SequenceEmpty() {build}
        y = ConcatFromSequence<axis = {axis}, new_axis = {new}>(list)"""
    signature = f"(int64 n, float[r, c] x) => (float[?, ?{', ?' * new}] y, seq(float[?, ?]) list)"
    check(model_of(signature, body), device, *trips(3, 1, 50), most_variants=1)


def test_repeat_interleave_as_pytorch_exports_it(device):
    step = (
        ON
        + """row = SequenceAt(rows, i) count = Gather(counts, i) u = Unsqueeze(count, first)
        once = Constant<value_ints = [1]>() times = Concat<axis = 0>(u, once)
        e = Tile(row, times) t = SequenceInsert(s, e)"""
    )
    body = f"""rows = SplitToSequence(x) n = SequenceLength(rows) none = SequenceEmpty()
        {loop(LIST, step, MORE)} y = ConcatFromSequence<axis = 0>(list)"""
    counts = [i64([2, 0, 3]), i64([0, 1, 4, 0, 0, 2, 1, 1, 3, 0, 0]), i64(range(20))]
    feeds = [{"x": normal(len(each), 2), "counts": each} for each in counts]
    model = model_of("(float[r, 2] x, int64[r] counts) => (float[?, 2] y)", body)
    check(model, device, *feeds, most_variants=2)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_split_edit_and_join_at_places_from_data(device, axis):
    body = f"""parts = SplitToSequence<axis = {axis}>(x, lengths) fewer = SequenceErase(parts, p)
        item = SequenceAt(parts, p) list = SequenceInsert(fewer, item, back)
        y = ConcatFromSequence<axis = {axis}>(list)"""
    signature = (
        "(float[6, 6, 6] x, int64[k] lengths, int64 p) => "
        "(float[?, ?, ?] y, seq(float[?, ?, ?]) list)"
    )
    given = ([1, 2, 3], 0), ([4, 1, 1], -2), ([1, 1, 1, 1, 2], 4)
    feeds = [{"x": normal(6, 6, 6), "lengths": i64(each), "p": i64(p)} for each, p in given]
    check(model_of(signature, body), device, *feeds, most_variants=1)
    session = tenon.InferenceSession(model_of(signature, body), device)
    for change, words in ({"p": 3}, "inside the sequence"), ({"lengths": [9, -3]}, "add up"):
        with pytest.raises(tenon.InvalidArgumentError, match=words):
            session.run(None, feeds[0] | change)


def test_pieces_that_do_not_fit_together(device):
    model = model_of("(seq(float) s) => (y)", "y = ConcatFromSequence<axis = 0>(s)")
    session = tenon.InferenceSession(model, device)
    for items, words in [
        ([normal(2, 3), normal(2, 4)], "agree on the other axes"),
        ([normal(2, 3), normal(2)], "1 to 2 axes"),
        ([], "must not be empty"),
    ]:
        with pytest.raises(tenon.Error, match=words):
            session.run(None, {"s": items})


def test_a_loop_reads_the_list_that_it_builds(device):
    pick = """has = Greater(i, zero) e = If(has) <
        then_branch = a () => (float[?, ?] p) { q = SequenceAt(s, back) p = Sin(q) },
        else_branch = o () => (float[?, ?] r) { r = Identity(x) }> t = SequenceInsert(s, e)"""
    body = "none = SequenceEmpty() " + loop(LIST, ON + pick, MORE)
    check(
        model_of("(int64 n, float[r, c] x) => (seq(float[?, ?]) list)", body), device, *trips(4, 0)
    )


def test_branches_give_lists_of_different_lengths(device):
    body = """list = If(c) <then_branch = t () => (seq(float[?]) a) { a = SequenceConstruct(x, x) },
        else_branch = e () => (seq(float[?]) b) { b = SequenceEmpty() }> n = SequenceLength(list)"""
    model = model_of("(bool c, float[3] x) => (seq(float[?]) list, int64 n)", body)
    feeds = [{"c": np.array(choice), "x": normal(3)} for choice in (True, False)]
    check(model, device, *feeds, most_variants=1)


# ---- Optionals ----


def test_an_optional_that_the_data_decides(device):
    choose = """maybe = If(c) <
        then_branch = t () => (optional(float[3]) a) { e = Exp(x) a = Optional(e) },
        else_branch = o () => (optional(float[3]) b) { b = Optional<type = float[3]>() }>
        has = OptionalHasElement(maybe)"""
    feeds = [{"c": np.array(choice), "x": normal(3)} for choice in (True, False)]
    check(
        model_of("(bool c, float[3] x) => (optional(float[3]) maybe, bool has)", choose),
        device,
        *feeds,
    )
    taking = model_of("(bool c, float[3] x) => (y)", choose + " y = OptionalGetElement(maybe)")
    with pytest.raises(tenon.InvalidArgumentError, match="must hold a value"):
        tenon.InferenceSession(taking, device).run(None, feeds[1])


# ---- Functions ----


def function(text, opset=18):
    return f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]> {text}'


def test_functions_nest_and_pass_on_attributes(device):
    functions = function(
        "Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    )
    functions += function("""Both <amount> (a, top) => (b, c) {
        e = own.Leak<slope: float = @amount>(a) b = Clip(e, , top) c = own.Leak(a) }""")
    body = "y, z = own.Both<amount = 2.0>(x, half) w, spare = own.Both<amount = -1.0>(z)"
    model = model_of("(float[n] x) => (float[n] y, float[n] w)", body, functions)
    check(model, device, {"x": normal(9)})


def test_a_function_has_its_own_opset_and_hides_no_fault(device):
    old = function("Flat (a) => (b) { b = Softmax(a) }", opset=11)
    unused = function("Spare (a) => (b) { b = Imagine(a) }")
    x = normal(2, 3, 4)
    model = model_of("(float[2, 3, 4] x) => (y)", "y = own.Flat(x)", old + unused)
    (y,) = tenon.InferenceSession(model, device).run(None, {"x": x})
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), 1e-5)
    with pytest.raises(tenon.UnsupportedError, match=r"\(Imagine\)"):
        tenon.InferenceSession(model_of("(float[2] x) => (y)", "y = own.Spare(x)", unused), device)


def test_each_call_draws_its_own_random_numbers(device):
    noise = function("Noise (a) => (b) { b = RandomUniformLike(a) }")
    model = model_of("(float[50] x) => (y, z)", "y = own.Noise(x) z = own.Noise(x)", noise)
    y, z = tenon.InferenceSession(model, device).run(None, {"x": normal(50)})
    assert not (y == z).any()


def test_functions_without_end_are_refused():
    def run(functions):
        model = model_of("(float[2] x) => (y)", "y = own.F0(x)", functions)
        tenon.InferenceSession(model, "cpu").run(None, {"x": normal(2)})

    with pytest.raises(tenon.UnsupportedError, match="calls itself"):
        run(function("F0 (a) => (b) { b = own.F0(a) }"))
    doubling = [f"F{i} (a) => (b) {{ c = own.F{i + 1}(a) b = own.F{i + 1}(c) }}" for i in range(40)]
    with pytest.raises(tenon.UnsupportedError, match="expand to more than"):
        run("".join(map(function, [*doubling, "F40 (a) => (b) { b = Identity(a) }"])))
