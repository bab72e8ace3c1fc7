"""The limits of docs/limits.md. Each model runs in the command, under caps on its memory, its
processor time and its stack, so a model that escapes a limit kills only that process."""

import os
import re
import subprocess

import numpy as np
import onnx
import pytest

from large_graphs import KINDS, X, link, model_of, node, repeat
from operator_checks import assert_matches

STACK_KB = 128


@pytest.fixture
def run(tmp_path):
    """Gives the outputs, or the message of a refusal."""

    def run_capped(model, *options, megabytes=400, seconds=20):
        (tmp_path / "model.onnx").write_bytes(model)
        np.save(tmp_path / "x.npy", X)
        caps = f"ulimit -s {STACK_KB} && ulimit -v {megabytes * 1000} && ulimit -t {seconds}"
        command = [os.environ["TENON_COMMAND"], "run", tmp_path, f"x={tmp_path}/x.npy", *options]
        command += ["--device=cpu", "--threads=1", f"--save={tmp_path}/out"]
        # A preloaded sanitizer reserves terabytes of addresses.
        environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        done = subprocess.run(
            ["sh", "-c", f'{caps} && exec "$@"', "sh", *command],
            capture_output=True,
            text=True,
            env=environment,
        )
        assert done.returncode in (0, 2), done.stderr
        if done.returncode:
            return done.stderr
        return {path.stem: np.load(path) for path in (tmp_path / "out").iterdir()}

    return run_capped


def assert_gives(outputs, **wanted):
    assert not isinstance(outputs, str), outputs
    for name, value in wanted.items():
        assert_matches(outputs[name], value, what=name)


IMPORTS = 'opset_import: ["" : 20, "own" : 1]'


def parse(body, weights="", functions=(), inputs=""):
    graph = f"g (float[rows, 3] x{inputs}) => (y) <{weights}> {{ {body} }}"
    own = (f'<domain: "own", {IMPORTS}> F{i} (a) => (b) {{ {f} }}' for i, f in enumerate(functions))
    text = f"<ir_version: 10, {IMPORTS}> {graph} {' '.join(own)}"
    return onnx.parser.parse_model(text).SerializeToString()


def field(number, content):
    """Protobuf by hand, since its Python package refuses deep nesting, and is slow at a million."""
    length, size = [], len(content)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def model_of_fields(nodes):
    model = onnx.load_from_string(model_of([]))
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString() + field(7, graph + nodes)


# ---- Long graphs ----


def with_gradient(nodes):
    gradient = node("Gradient", ["x"], "dx", domain="ai.onnx.preview.training", xs=["x"], y="y")
    return model_of([*nodes, gradient], ["y", "dx"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_graph_and_its_gradient(run, kind, count=1200):
    build, result, gradient = KINDS[kind]
    assert_gives(run(with_gradient(build(count))), y=result(count), dx=gradient(count))


@pytest.mark.parametrize(
    "kind", [k if k == "elementwise" else pytest.param(k, marks=pytest.mark.extra) for k in KINDS]
)
def test_a_graph_of_100000_nodes(run, kind, count=100_008):
    build, result, _ = KINDS[kind]
    assert_gives(run(model_of(build(count)), megabytes=4000, seconds=60), y=result(count))


# ---- Nesting ----


def nested_loops(depth):
    """Each runs once, and the innermost negates."""
    inner = node("Neg", ["carried"], "next").SerializeToString()
    for level in range(depth, 0, -1):
        names = [(11, b"i"), (11, b"on"), (11, b"carried"), (12, b"on"), (12, b"next")]
        body = field(1, inner) + b"".join(field(role, field(1, name)) for role, name in names)
        old, new = ("carried", "next") if level > 1 else ("x", "y")
        inner = node("Loop", ["once", "", old], new).SerializeToString()
        inner += field(5, field(1, b"body") + field(6, body))
    return model_of_fields(field(1, inner))


def test_graphs_nest_32_deep(run):
    assert_gives(run(nested_loops(31)), y=-X)
    for depth in 32, 2000:
        assert "nested more than 32 deep" in run(nested_loops(depth))


def nested_calls(depth, call="b = own.F{}(a)"):
    calls = [call.format(i + 1) for i in range(depth - 1)]
    return parse("y = own.F0(x)", functions=[*calls, "b = Neg(a)"])


def test_calls_and_graphs_together_nest_64_deep(run):
    in_a_loop = """n = Constant<value_int = 1>()
        b = Loop<body = g (i, on, v) => (on, w) {{ w = own.F{}(v) }}>(n, "", a)"""
    assert_gives(run(nested_calls(63)), y=-X)
    assert_gives(run(nested_calls(32, in_a_loop)), y=-X)
    for model in nested_calls(64), nested_calls(2000), nested_calls(33, in_a_loop):
        assert "nested more than 64 deep" in run(model)


def test_functions_may_not_call_each_other(run):
    model = parse("y = own.F0(x)", functions=["b = own.F1(a)", "b = own.F0(a)"])
    assert "calls itself" in run(model)


# ---- Rank ----


def numbers(values):
    return "{" + ", ".join(map(str, values)) + "}"


@pytest.mark.parametrize(
    "model_of_rank",
    [
        lambda n: parse("y = Unsqueeze(x, axes)", f"int64[{n - 2}] axes = {numbers(range(n - 2))}"),
        lambda n: parse("y = Reshape(x, to)", f"int64[{n}] to = {numbers([1] * (n - 2) + [2, 3])}"),
        lambda n: parse("y = Expand(x, to)", f"int64[{n}] to = {numbers([1] * n)}"),
        lambda n: parse("y = Mul(x, w)", f"float{[1] * n} w = {{1}}"),
        lambda n: parse(
            "r = Gather(w, i) y = Mul(x, r)",
            f"float{[1] * 9} w = {{1}}, int64{[1] * (n - 8)} i = {{0}}",
        ),
    ],
)
def test_a_tensor_has_16_axes(run, model_of_rank):
    assert_gives(run(model_of_rank(16)), y=X.reshape([1] * 14 + [2, 3]))
    assert re.search("(more than|at most|limit of) 16", run(model_of_rank(17)))


# ---- Node count and function expansion ----


def test_a_model_has_a_million_nodes(run):
    idle = field(1, field(1, b"x") + field(4, b"Neg"))
    last = field(1, node("Neg", ["x"], "y").SerializeToString())
    assert_gives(run(model_of_fields(idle * (2**20 - 1) + last)), y=-X)
    assert "more than 1048576 nodes" in run(model_of_fields(idle * 2**20 + last), megabytes=50)


def doubling(levels, innermost):
    calls = [f"c = own.F{i + 1}(a) b = own.F{i + 1}(c)" for i in range(levels)]
    return parse("y = own.F0(x)", functions=[*calls, innermost])


def test_functions_that_double_are_counted_before_they_are_expanded(run):
    assert_gives(run(doubling(10, "b = Neg(a)")), y=X)
    assert "more than 1048576 nodes" in run(doubling(60, "b = Neg(a)"), megabytes=50)


def test_compiling_is_held_to_the_memory_limit(run):
    message = run(doubling(18, "b = Softmax(a)"), "--memory-limit=1MB")
    assert "cannot compile the model: it needs more than its limit of 256.0 MB" in message


# ---- Sizes ----


def size_chain(step, count):
    """Applies `step` to the number of rows, again and again, and adds the result to x."""
    steps = [step.format(old=f"s{i}", new=f"s{i + 1}", i=i) for i in range(count)]
    ends = f"f = Cast<to = 1>(s{count}) y = Add(x, f)"
    return parse(
        f"s0 = Shape<end = 1>(x) {' '.join(steps)} {ends}", "int64 two = {2}, int64 three = {3}"
    )


THREE_HALVES_AND_BACK = """a{i} = Mul({old}, three) b{i} = Div(a{i}, two)
    c{i} = Mul(b{i}, two) {new} = Div(c{i}, three)"""
SQUARE = "{new} = Mul({old}, {old})"
ADD_A_QUOTIENT = (
    """k{i} = Constant<value_int = 1{i}>() q{i} = Div(s0, k{i}) {new} = Add({old}, q{i})"""
)


@pytest.mark.parametrize(
    ("step", "enough", "rows", "too_many"),
    [(THREE_HALVES_AND_BACK, 100, 2, 300), (SQUARE, 3, 256, 5), (ADD_A_QUOTIENT, 1000, 2, 1100)],
    ids=["depth", "factors", "terms"],
)
def test_a_size_is_a_bounded_expression(run, step, enough, rows, too_many):
    assert_gives(run(size_chain(step, enough)), y=X + rows)
    assert "too long an expression" in run(size_chain(step, too_many))


def test_a_tensor_has_2_to_the_48_elements(run):
    def model(columns):
        body = "w = ConstantOfShape(s) n = Size(w) y = Cast<to = 11>(n)"
        return parse(body, f"int64[2] s = {numbers([2**24, columns])}")

    assert_gives(run(model(2**24)), y=np.float64(2**48))
    assert "no tensor can have the shape" in run(model(2**24 + 1))


# ---- Constant folding ----


@pytest.mark.parametrize(
    ("huge", "wanted"),
    [
        ("w = ConstantOfShape<value = float[1] {7}>(n)", [7, 7, 7]),
        ("s = Squeeze(n) r = Range(nought, s, one) w = Cast<to = 1>(r)", [0, 1, 2]),
        ("e = Expand(seven, n) w = Mul(e, e)", [49, 49, 49]),
        ("w = Tile(seven, n)", [7, 7, 7]),
    ],
)
def test_a_huge_constant_is_not_made(run, huge, wanted):
    weights = f"""int64[1] n = {{{2**40}}}, int64 nought = {{0}}, int64 one = {{1}},
        float[1] seven = {{7}}, int64[1] start = {{0}}, int64[1] end = {{3}}"""
    model = parse(f"{huge} part = Slice(w, start, end) y = Add(x, part)", weights)
    assert_gives(run(model), y=X + np.float32(wanted))


def test_a_constant_that_doubles_meets_the_memory_limit(run):
    joins = " ".join(f"w{i + 1} = Concat<axis = 0>(w{i}, w{i})" for i in range(40))
    model = parse(f"{joins} m = ReduceMax(w40) y = Add(x, m)", "float[2] w0 = {1, 2}")
    assert '"memory_limit" is 100.0 MB' in run(model, "--memory-limit=100MB")


def test_folding_that_is_too_much_work_is_left_to_the_run(run):
    """The reference would take a minute over these products, and 200 MB."""
    eye = node("Constant", [], "eye", value=onnx.numpy_helper.from_array(np.eye(64, dtype="f")))
    end = [node("ReduceSum", ["end"], "sum"), node("Add", ["x", "sum"], "y")]
    chain = repeat(link("MatMul", "eye"), link("Neg"), first="eye", then=end)
    assert_gives(run(model_of([eye, *chain(4000)]), megabytes=200), y=X + 64)
