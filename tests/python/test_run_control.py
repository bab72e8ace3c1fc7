"""Capping a run's memory, cancelling it, and bounding and freeing what a session keeps."""

import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tenon
from operator_checks import f32, i64, normal
from tenon._gradients import Tape

FOREVER = 2**40
MOST_VARIANTS = 64


def parse(text):
    header = '<ir_version: 10, opset_import: ["" : 20, "own" : 1]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


COUNTING = parse("""g (int64 n, float[2] x) => (float[2] y)
    <float[2] step = {1, 2}, int64 one = {1}, bool yes = {1}> {
    y = Loop<body = b (int64 i, bool on, v) => (more, w) {
        w = Add(v, step) made = Add(i, one) more = Less(made, n) }>("", yes, x) }""")

# Two matrices of `shape` and a vector, of which only the last is an output.
SQUARING = parse("""g (int64[2] shape, float x) => (y) <int64[1] axes = {0}> {
    a = RandomUniformLike(x) wide = Expand(a, shape) noise = RandomUniformLike(wide)
    product = MatMul(noise, noise) y = ReduceMax(product, axes) }""")

# Axes are guarded by value, so each list of them has a variant of its own.
SUMMING = parse("""g (float[2, 2, 2, 2, 2, 2] x, int64[3] axes) => (y) {
    squares = Mul(x, x) y = ReduceSum(squares, axes) }""")
AXES = [i64([a, b, c]) for a in range(6) for b in range(6) for c in range(6) if len({a, b, c}) == 3]


def slow_to_compile():
    """`slow` takes half a million nodes, and `quick` one."""
    domain = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'
    bodies = [f"c = own.F{i + 1}(a) b = own.F{i + 1}(c)" for i in range(18)] + ["b = Sin(a)"]
    functions = "".join(f"{domain} F{i} (a) => (b) {{ {body} }}" for i, body in enumerate(bodies))
    graph = "g (float[2] x) => (slow, quick) { slow = own.F0(x) quick = Neg(x) }"
    return parse(graph + functions)


@contextlib.contextmanager
def soon(action):
    timer = threading.Timer(0.05, action)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def handling_ctrl_c(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A test runner in the background may have been told to ignore it."""
    with handling_ctrl_c(signal.default_int_handler):
        yield


def count(session, trips, run_options=None):
    return session.run(None, {"n": i64(trips), "x": f32([0, 0])}, run_options)[0].tolist()


# ---- Cancelling ----


def test_terminate_ends_a_run_from_another_thread(device):
    for name in device, "reference":
        session, options = tenon.InferenceSession(COUNTING, name), tenon.RunOptions()
        assert count(session, 3, options) == [3, 6]
        terminating = soon(lambda o=options: setattr(o, "terminate", True))
        with terminating, pytest.raises(tenon.CancelledError):
            count(session, FOREVER, options)
        with pytest.raises(tenon.CancelledError):
            count(session, 1, options)
        assert count(session, 2) == [2, 4]
        options.terminate = False
        assert count(session, 4, options) == [4, 8]


# In each, one kernel sums `n` ones that take no memory. A 0 in the shape of a or b stands for `n`.
ENDLESS_KERNELS = {
    "one row": ("y = ReduceSum(a)", [0], [1]),
    "along rows": ("axes = Constant<value_ints = [1]>() y = ReduceSum(a, axes)", [100, 0], [1]),
    "across rows": ("axes = Constant<value_ints = [0]>() y = ReduceSum(a, axes)", [0, 100], [1]),
    "small product": ("y = MatMul(a, b)", [7, 0], [0, 9]),
    "large product": ("y = MatMul(a, b)", [200, 0], [0, 200]),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", ENDLESS_KERNELS)
def test_ctrl_c_ends_a_cpu_kernel_in_its_middle(kind, threads):
    nodes, *shapes = ENDLESS_KERNELS[kind]
    ranks = [len(shape) for shape in shapes]
    model = parse(f"""g (float x, int64[{ranks[0]}] a_shape, int64[{ranks[1]}] b_shape) => (y) {{
        a = Expand(x, a_shape) b = Expand(x, b_shape) {nodes} }}""")
    session = tenon.InferenceSession(model, "cpu", threads=threads, memory_limit="64MB")

    def sums(n):
        a_shape, b_shape = (i64([size or n for size in shape]) for shape in shapes)
        return session.run(None, {"x": f32(1), "a_shape": a_shape, "b_shape": b_shape})[0]

    assert np.all(sums(1000) == 1000)
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        sums(FOREVER)
    assert np.all(sums(100_000) == 100_000)


@pytest.mark.parametrize("queries", [1, 64])
def test_ctrl_c_ends_attention_to_endless_keys(queries):
    model = parse("""g (float[1, 1, Q, 8] q, float[8] row, int64[4] shape) => (y) {
        keys = Expand(row, shape) across = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(q, across) weights = Softmax(scores) y = MatMul(weights, keys) }""")
    session = tenon.InferenceSession(model, "cpu", threads=2, memory_limit="64MB")
    feed = {"q": normal(1, 1, queries, 8), "row": f32(range(8))}
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        session.run(None, feed | {"shape": i64([1, 1, FOREVER, 8])})
    (y,) = session.run(None, feed | {"shape": i64([1, 1, 100, 8])})
    np.testing.assert_allclose(y, np.broadcast_to(feed["row"], y.shape), rtol=1e-5)


def test_ctrl_c_ends_an_endless_sum_of_weights():
    model = parse(f"""g (float x) => (slow, quick)
        <float[1, 3] w = {{1, 2, 3}}, int64[2] shape = {{{FOREVER}, 3}}> {{
        wide = Expand(w, shape) total = ReduceSum(wide) slow = Mul(x, total) quick = Neg(x) }}""")
    session = tenon.InferenceSession(model, "cpu")
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        session.run(["slow"], {"x": f32(1)})
    assert session.run(["quick"], {"x": f32(1)})[0] == -1


def test_ctrl_c_in_a_kernel_of_a_training_step_changes_nothing():
    model = parse("""g (int64[2] shape) => (float loss) <float[1, 2] w = {1, 2}> {
        wide = Expand(w, shape) loss = ReduceSum<keepdims = 0>(wide) }""")
    trainer = tenon.Trainer(model, optimizer=tenon.SGD(lr=0.25), device="cpu")
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        trainer.step({"shape": i64([FOREVER, 2])})
    assert [trainer.step({"shape": i64([2, 2])}) for _ in range(2)] == [6, 4]


def test_ctrl_c_ends_a_loop_and_leaves_the_state(device):
    session = tenon.InferenceSession(COUNTING, device, state={"x": "y"})
    session.run(None, {"n": i64(3), "x": f32([0, 0])})
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        session.run(None, {"n": i64(FOREVER)})
    assert session.run(["y"], {"n": i64(1)})[0].tolist() == [4, 8]


def test_ctrl_c_ends_a_compilation():
    model, feed = slow_to_compile(), {"x": f32([1, 2])}
    session = tenon.InferenceSession(model, "cpu")
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        session.run(["slow"], feed)
    assert session.variant_count == 0
    assert session.run(["quick"], feed)[0].tolist() == [-1, -2]
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        tenon.explain(model, "cpu")


def test_a_handler_may_use_the_session_that_it_interrupts():
    session, answers = tenon.InferenceSession(COUNTING, "cpu"), []

    def handler(*_):
        answers.append(count(session, 2))
        session.trim()
        raise SystemExit

    with handling_ctrl_c(handler), pytest.raises(SystemExit), soon(press_ctrl_c):
        count(session, FOREVER)
    assert answers == [[2, 4]]


def test_a_handler_cannot_wait_for_the_compilation_that_it_interrupts():
    session, feed = tenon.InferenceSession(slow_to_compile(), "cpu"), {"x": f32([1, 2])}
    with (
        handling_ctrl_c(lambda *_: session.run(["quick"], feed)),
        pytest.raises(tenon.InvalidArgumentError, match="interrupted a compilation"),
        soon(press_ctrl_c),
    ):
        session.run(["slow"], feed)


def test_ctrl_c_ends_a_training_step_and_changes_nothing(device):
    model = parse("""g (int64 n, float[2] x) => (float loss) <float[2] w = {1, 2}> {
        y = Loop<body = b (int64 i, bool on, v) => (on, u) { u = Neg(v) }>(n, "", x)
        product = Mul(y, w) loss = ReduceSum<keepdims = 0>(product) }""")
    trainer = tenon.Trainer(model, optimizer=tenon.SGD(lr=0.5), device=device)
    assert trainer.step({"n": i64(2), "x": f32([1, 1])}) == 3
    with pytest.raises(KeyboardInterrupt), soon(press_ctrl_c):
        trainer.step({"n": i64(FOREVER), "x": f32([1, 1])})
    assert (trainer.progress.batches, trainer.progress.steps) == (1, 1)
    assert trainer.step({"n": i64(2), "x": f32([1, 1])}) == 2


# ---- The memory limit ----


def square(session, side):
    return session.run(None, {"shape": i64([side, side]), "x": f32(0)})[0].shape


@pytest.mark.parametrize("limit", [1_000_000, "1MB"])
def test_a_run_is_held_to_its_memory_limit(device, limit):
    session = tenon.InferenceSession(SQUARING, device, memory_limit=limit)
    for side in 30, 400, 200, 100_000, 30:  # two matrices of 400 rows are 1.28 MB
        if side < 400:
            assert square(session, side) == (1, side)
            continue
        with pytest.raises(tenon.OutOfMemoryError, match=r'"memory_limit" is 1\.0 MB'):
            square(session, side)


def test_earlier_runs_take_none_of_the_limit(device):
    model = parse("""g (float[a] x, float[b] z) => (y) <int64 axis = {0}> {
        left = CumSum(x, axis) right = CumSum(z, axis) both = Concat<axis = 0>(left, right)
        y = ReduceMax(both) }""")
    session = tenon.InferenceSession(model, device, memory_limit=400_000, disable="fuse")
    long, short = np.ones(32_000, np.float32), np.ones(2, np.float32)
    for x, z in (long, short), (short, long), (long, short):
        assert session.run(None, {"x": x, "z": z})[0] == len(long)
    with pytest.raises(tenon.OutOfMemoryError):
        session.run(None, {"x": long, "z": long})


@pytest.mark.filterwarnings("ignore:.*no GPU kernel")
@pytest.mark.parametrize(
    ("value", "body"),
    [("float[1] x = {1}", "Concat<axis = 0>(v, v)"), ('string[1] x = {"a"}', "StringConcat(v, v)")],
)
def test_a_value_that_doubles_meets_the_limit(device, value, body):
    model = parse(f"""g (int64 n) => (y) <{value}> {{
        y = Loop<body = b (int64 i, bool on, v) => (on, w) {{ w = {body} }}>(n, "", x) }}""")
    session = tenon.InferenceSession(model, device, memory_limit="1MB")
    with pytest.raises(tenon.OutOfMemoryError, match="limit"):
        session.run(None, {"n": i64(45)})
    assert len("".join(map(str, session.run(None, {"n": i64(3)})[0]))) in (8, len("1.0") * 8)


def test_a_state_counts_towards_the_limit(device):
    model = parse("g (float[n] past, float[m] x) => (now) { now = Concat<axis = 0>(past, x) }")
    session = tenon.InferenceSession(model, device, state={"past": "now"}, memory_limit="1MB")
    x = np.ones(50_000, np.float32)
    session.run(None, {"past": x[:2], "x": x})
    with pytest.raises(tenon.OutOfMemoryError):
        [session.run(None, {"x": x}) for _ in range(5)]
    # One more element fits in the room that the state already has.
    assert session.run(None, {"x": x[:1]}) == []


def test_the_trainer_and_the_command_take_the_limit(tmp_path):
    model = parse("""g (float[n, 1] x) => (float loss) <float[1, 4] w = {1, 2, 3, 4}> {
        wide = MatMul(x, w) square = MatMul(wide, across) across = Transpose(wide)
        bent = Sin(square) loss = ReduceSum<keepdims = 0>(bent) }""")
    trainer = tenon.Trainer(model, device="cpu", memory_limit="1MB")
    with pytest.raises(tenon.OutOfMemoryError):
        trainer.step({"x": normal(1000, 1)})
    assert np.isfinite(trainer.step({"x": normal(10, 1)}))

    (tmp_path / "model.onnx").write_bytes(model)
    command = [os.environ["TENON_COMMAND"], "run", tmp_path, "--device=cpu", "--memory-limit=1MB"]
    assert subprocess.run([*command, "--dim=n=10"], capture_output=True).returncode == 0
    assert b"memory_limit" in subprocess.run([*command, "--dim=n=1000"], capture_output=True).stderr


@pytest.mark.parametrize("limit", [0, -1, 1.5, "much", "2TB", f"{2**60}GB", True])
def test_a_limit_must_be_a_size(limit):
    with pytest.raises(tenon.InvalidArgumentError, match="positive number of bytes"):
        tenon.InferenceSession(COUNTING, "cpu", memory_limit=limit)


# ---- What a session keeps ----

CUBE = normal(2, 2, 2, 2, 2, 2)


def check_sum(session, axes):
    (y,) = session.run(None, {"x": CUBE, "axes": axes})
    np.testing.assert_allclose(y, (CUBE * CUBE).sum(tuple(axes), keepdims=True), 1e-5)


@pytest.mark.slow_on_gpu
def test_the_variants_that_were_used_last_are_kept(device):
    session = tenon.InferenceSession(SUMMING, device)
    for axes in AXES:
        check_sum(session, axes)
        check_sum(session, AXES[0])
    for axes in AXES[1 - MOST_VARIANTS :]:
        check_sum(session, axes)
    assert session.variant_count == len(AXES)
    check_sum(session, AXES[1])
    assert session.variant_count == len(AXES) + 1


def test_a_backward_pass_outlives_its_variants_place():
    session = tenon.InferenceSession(SUMMING, "cpu")
    tape = Tape(session._program, ["y"], {"x": CUBE, "axes": AXES[0]}, ["y"], ["x"])
    for axes in AXES:
        check_sum(session, axes)
    session.trim()
    (gradient,) = tape.backward(["x"], {"y": np.ones_like(tape.outputs[0])})
    np.testing.assert_allclose(gradient, 2 * CUBE)


def test_threads_run_while_variants_are_dropped():
    session = tenon.InferenceSession(SUMMING, "cpu")

    def work(thread):
        for turn in range(60):
            check_sum(session, AXES[(thread * 17 + turn * 7) % len(AXES)])
            if thread == 0 and turn % 20 == 0:
                session.trim()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_trimming_keeps_the_state_and_the_answers(device):
    model = parse("""g (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 1, 0, 1}> {
        product = MatMul(x, w) turned = Transpose(product) again = MatMul(turned, w)
        y = Transpose(again) }""")
    session = tenon.InferenceSession(model, device, state={"x": "y"})
    x, w = np.eye(2, dtype=np.float32), f32([[1, 1], [0, 1]])
    for turn in range(9):
        (y,) = session.run(["y"], {} if turn else {"x": x})
        x = w.T @ x @ w
        np.testing.assert_array_equal(y, x)
        if turn % 3 == 2:
            session.trim()
    assert session.variant_count == 3
