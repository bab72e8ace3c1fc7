"""Sessions and trainers among threads, on few cores, and across a fork."""

import multiprocessing
import os
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from onnx.helper import make_node

import tenon
from language_models import attending, greedy_tokens, write
from small_models import build, value
from test_command import COMMAND
from trainer_checks import batch, open_trainer

# Python 3.12 and later warn of any fork in a process that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 120

# Small integers, so that NumPy's sums are exact too.
WEIGHT, X = np.random.default_rng(0).integers(-2, 3, (2, 256, 256))
PRODUCT = X @ WEIGHT
FEED = {"x": X.astype(np.float32)}


def product_session(threads=3):
    inputs = [value("x", np.float32, ["rows", 256])]
    nodes = [make_node("MatMul", ["x", "w"], ["y"]), make_node("Softmax", ["y"], ["shares"])]
    model = build(nodes, inputs, ["y", "shares"], {"w": WEIGHT.astype(np.float32)})
    return tenon.InferenceSession(model.SerializeToString(), device="cpu", threads=threads)


def assert_multiplies(session):
    np.testing.assert_array_equal(session.run(None, FEED)[0], PRODUCT)


def assert_passes_in_a_child(check):
    child = FORK.Process(target=check)
    child.start()
    child.join(PATIENCE_SECONDS)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def meanwhile(work):
    """Another thread repeats `work` throughout."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def paused_in(monkeypatch, name, call):
    """Another thread is making `call`, and has got as far as the extension's function `name`."""
    arrived, may_go_on, function = threading.Event(), threading.Event(), getattr(tenon._core, name)

    def pause(*arguments):
        if threading.current_thread() is thread:
            arrived.set()
            may_go_on.wait()
        return function(*arguments)

    monkeypatch.setattr(tenon._core, name, pause)
    thread = threading.Thread(target=call)
    thread.start()
    try:
        assert arrived.wait(PATIENCE_SECONDS)
        yield
    finally:
        may_go_on.set()
        thread.join()


def test_the_default_count_follows_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        listing = subprocess.check_output([COMMAND, "devices"], text=True)
    finally:
        os.sched_setaffinity(0, allowed)
    assert " 1 thread," in listing


def test_the_bits_do_not_depend_on_which_thread_did_what():
    session = product_session(threads=16)
    feed = {"x": np.random.default_rng(1).standard_normal((256, 256), np.float32)}
    with meanwhile(lambda: session.run(None, FEED)):
        runs = {b"".join(y.tobytes() for y in session.run(None, feed)) for _ in range(30)}
    assert len(runs) == 1


def test_a_child_runs_frees_and_makes_sessions():
    sessions = [product_session() for _ in range(3)]
    assert_multiplies(sessions[0])

    def check():
        assert_multiplies(sessions[0])
        assert_multiplies(sessions[1])
        assert len(os.listdir("/proc/self/task")) == 5
        assert_passes_in_a_child(lambda: assert_multiplies(sessions[0]))
        sessions.clear()
        assert_multiplies(product_session())

    assert_passes_in_a_child(check)
    assert_multiplies(sessions[1])


# AddressSanitizer's own allocator is not safe across such a fork, and `make sanitize` omits this.
@pytest.mark.slow
def test_a_pool_of_processes_works_while_a_thread_compiles_and_runs():
    sessions = [product_session()]

    def work():
        sessions[0] = product_session()
        for _ in range(3):
            assert_multiplies(sessions[0])

    def adopt():
        global inherited
        inherited = sessions[0]

    with meanwhile(work), FORK.Pool(2, adopt, maxtasksperchild=1) as pool:
        rows = pool.map_async(row_of_product, range(20), chunksize=1).get(PATIENCE_SECONDS)
    np.testing.assert_array_equal(rows, PRODUCT[:20])


def row_of_product(row):
    return inherited.run(None, FEED)[0][row]


def test_a_child_has_its_own_copy_of_a_state(monkeypatch):
    inputs = [value(name, np.float32, [1]) for name in ("sum", "x")]
    model = build([make_node("Add", ["sum", "x"], ["next"])], inputs, ["next"])
    session = tenon.InferenceSession(model.SerializeToString(), device="cpu", state={"sum": "next"})

    def assert_sum(wanted, **feed):
        assert session.run(["next"], feed)[0] == wanted

    assert_sum(3, sum=[1], x=[2])
    assert_passes_in_a_child(lambda: assert_sum(7, x=[4]))
    with paused_in(monkeypatch, "run", lambda: assert_sum(4, x=[1])):
        assert_passes_in_a_child(lambda: assert_sum(11, sum=[5], x=[6]))
    assert_sum(6, x=[2])


def test_a_child_generates_though_another_thread_was(tmp_path, monkeypatch):
    write(tmp_path, attending("separate"))
    model = tenon.LanguageModel(tmp_path, device="cpu")

    def check():
        generation = tenon.generate(model, "one", max_tokens=4)
        list(generation)
        assert generation.tokens == greedy_tokens(b"one", 4)

    with paused_in(monkeypatch, "run", check):
        assert_passes_in_a_child(check)


def test_a_child_trains_unless_the_fork_cut_a_step_short(monkeypatch):
    trainer, twin, feed = open_trainer("cpu"), open_trainer("cpu"), batch(0)
    losses = [twin.step(feed) for _ in range(3)]
    trainer.step(feed)

    def goes_on():
        assert [trainer.step(feed), trainer.step(feed)] == losses[1:]

    def is_refused():
        with pytest.raises(tenon.Error, match="when the process forked"):
            trainer.step(feed)
        assert open_trainer("cpu").step(feed) == losses[0]

    assert_passes_in_a_child(goes_on)
    with paused_in(monkeypatch, "trainer_step", lambda: trainer.step(feed)):
        assert_passes_in_a_child(is_refused)
    assert trainer.step(feed) == losses[2]
