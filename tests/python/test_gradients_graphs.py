"""The gradients of graphs of several nodes: control flow, shared values and fused patterns."""

import numpy as np
import pytest
from onnx.helper import make_node

import tenon
from gradient_checks import (
    Model,
    Slopes,
    check_gradients,
    compile_program,
    gradients_of,
    real,
    subgraph,
)
from operator_checks import assert_matches, f32, i64, whole
from tenon import _core

X, W, ROW = real(3, 4), real(4, 4), real(4)


def nodes_of(text):
    """Lines such as "y = Add a b"."""
    lines = [line.split() for line in text.split(";")]
    return [make_node(words[2], words[3:], [words[0]]) for words in lines]


def if_(condition, outputs, then, otherwise):
    """Each branch is its nodes, and the names of its results."""
    branches = [subgraph(nodes, [], results.split()) for nodes, results in (then, otherwise)]
    return make_node(
        "If", [condition], outputs.split(), then_branch=branches[0], else_branch=branches[1]
    )


def scan(inputs, outputs, parameters, nodes, results, scanned=1, **attributes):
    body = subgraph(nodes, parameters.split(), results.split())
    return make_node(
        "Scan", inputs.split(), outputs.split(), body=body, num_scan_inputs=scanned, **attributes
    )


# ---- Values with several readers ----


@pytest.mark.slow_on_gpu
def test_slices_that_touch_overlap_and_leave_gaps(device):
    bounds = [(5, 7, 1), (0, 2, 1), (2, 3, 1), (1, 6, 1), (1, 2, 0), (8, 9, 1), (8, 9, 1)]
    weights, nodes = {}, []
    for i, three in enumerate(bounds):
        names = [f"{what}{i}" for what in ("start", "end", "axis")]
        weights |= dict(zip(names, i64(three)[:, None], strict=True))
        nodes.append(make_node("Slice", ["x", *names], [f"y{i}"]))
    outputs = [f"y{i}" for i in range(len(bounds))]
    check_gradients(device, Model(nodes, {"x": real(3, 10)}, outputs, weights))


def test_an_input_that_is_an_output_or_is_read_twice_or_never(device):
    nodes = nodes_of("a = Mul x x; b = Max x x; c = Sub x x; d = Identity w")
    check_gradients(device, Model(nodes, {"x": X, "w": W, "unused": ROW}, list("abcd")))


def test_tied_embeddings(device):
    nodes = nodes_of("e = Gather w ids; t = Transpose w; s = MatMul e t; f = Gather w ids2")
    feed = {"w": real(5, 3), "ids": i64([4, 0, 4]), "ids2": i64([-1, 1])}
    check_gradients(device, Model(nodes, feed, ["s", "f"]))


def test_a_size_that_non_zero_gives(device):
    nodes = nodes_of("n = NonZero mask; t = Transpose n; picked = GatherND x t; y = Sin picked")
    check_gradients(device, Model(nodes, {"x": X, "mask": X > 0}, ["y"]))


def test_windows_over_a_reversed_strided_broadcast_view(device):
    nodes = nodes_of("wide = Expand x shape; thin = Slice wide starts ends axes steps")
    nodes.append(make_node("AveragePool", ["thin"], ["y"], kernel_shape=[2, 3], strides=[1, 2]))
    weights = {"shape": [1, 2, 3, 1], "starts": [-2], "ends": [0], "axes": [3], "steps": [-2]}
    check_gradients(device, Model(nodes, {"x": real(2, 1, 17)}, ["y"], weights))


# ---- Control ----


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_nested_ifs_with_captures(device, first, second):
    inner = if_("second", "i", (nodes_of("a = Mul h row"), "a"), (nodes_of("b = Sin x"), "b"))
    then = [inner, *nodes_of("p = MatMul i w; q = Identity x")], "p q"
    otherwise = nodes_of("r = Exp h; s = Identity fixed"), "r s"
    nodes = [
        *nodes_of("h = Tanh x"),
        if_("first", "y z", then, otherwise),
        *nodes_of("u = Add y h"),
    ]
    feed = {"x": X, "w": W, "row": ROW, "first": np.array(first), "second": np.array(second)}
    check_gradients(device, Model(nodes, feed, ["u", "z"], {"fixed": X}))


@pytest.mark.parametrize("condition", [True, False])
def test_branches_of_different_sizes(device, condition):
    then = nodes_of("a = Slice x start end"), "a"
    nodes = [if_("c", "y", then, (nodes_of("b = MatMul w w"), "b")), *nodes_of("z = Softmax y")]
    feed = {"x": X, "w": W, "start": i64([1]), "end": i64([3]), "c": np.array(condition)}
    check_gradients(device, Model(nodes, feed, ["z"]))


def test_the_branch_that_is_not_taken_gives_no_nan(device):
    nodes = [if_("c", "y", (nodes_of("a = Sqrt x"), "a"), (nodes_of("b = Neg x"), "b"))]
    check_gradients(device, Model(nodes, {"x": X, "c": np.array(False)}, ["y"]))


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_scan_with_captures(device, steps):
    body = nodes_of("p = MatMul state w; q = Add p item; next = Tanh q; out = Mul next row")
    nodes = [scan("row x", "last all", "state item", body, "next out")]
    check_gradients(device, Model(nodes, {"x": X[:steps], "w": W, "row": ROW}, ["last", "all"]))


@pytest.mark.slow_on_gpu
def test_a_scan_in_other_directions_and_axes(device):
    body = nodes_of("p = Mul a b; next = Add p state; out = Sin state; copy = Identity a")
    options = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0]}
    options |= {"scan_output_axes": [1, 0], "scan_output_directions": [0, 1]}
    nodes = [scan("start x v", "last y z", "state a b", body, "next out copy", 2, **options)]
    feed = {"start": real(3), "x": X, "v": real(4, 3)}
    check_gradients(device, Model(nodes, feed, ["last", "y", "z"]))


@pytest.mark.slow_on_gpu
def test_states_that_swap_or_count_or_come_to_need_a_gradient(device):
    body = nodes_of("c2 = Add c one; t = Gather x c; a2 = Mul b t; b2 = Add a item; k = Identity x")
    nodes = [scan("zero first first x", "count a9 b9 ks", "c a b item", body, "c2 a2 b2 k")]
    weights = {"zero": i64(0), "one": i64(1), "first": ROW}
    check_gradients(device, Model(nodes, {"x": X}, ["a9", "ks"], weights))


@pytest.mark.slow_on_gpu
def test_nested_scans_with_an_if(device):
    choice = if_("flag", "m", (nodes_of("p = Mul item row"), "p"), (nodes_of("q = Sin w0"), "q"))
    body = [choice, *nodes_of("t = Mul s m; s2 = Cos t; out = Add item outer")]
    inner = scan("outer matrix flags", "sum rows", "s item flag", body, "s2 out", 2)
    nodes = [scan("w0 x", "last all", "outer matrix", [inner], "sum rows")]
    feed = {"x": real(2, 3, 4), "row": ROW, "w0": W[0], "flags": np.array([True, False, True])}
    check_gradients(device, Model(nodes, feed, ["last", "all"]))


@pytest.mark.slow_on_gpu
def test_a_scan_inside_an_if_and_one_that_carries_nothing(device):
    mapped = scan("x", "a", "item", nodes_of("out = MatMul item turned"), "out")
    nodes = [*nodes_of("turned = Transpose w"), if_("c", "y", ([mapped], "a"), ([], "x"))]
    nodes.append(scan("y", "z", "item", nodes_of("out = Softmax item"), "out"))
    check_gradients(device, Model(nodes, {"x": X, "w": W, "c": np.array(True)}, ["z"]))


def test_a_scan_whose_sizes_change_from_step_to_step(device):
    body = nodes_of("part = Slice w zero end; sums = ReduceSum part zero; next = Mul state sums")
    nodes = [scan("start ends", "last", "state end", body, "next")]
    feed = {"start": real(1, 4), "w": W, "ends": i64([[2], [4], [1]])}
    check_gradients(device, Model(nodes, feed, ["last"], {"zero": i64([0])}))


@pytest.mark.slow_on_gpu
def test_a_batched_scan_of_opset_8(device):
    body = subgraph(nodes_of("next = Mul s item; out = Sin next"), ["s", "item"], ["next", "out"])
    node = make_node("Scan", ["", "start", "x"], ["last", "all"], body=body, num_scan_inputs=1)
    feed = {"start": real(2, 4), "x": real(2, 3, 4)}
    check_gradients(device, Model([node], feed, ["last", "all"], opset=8))


# ---- Patterns that the passes replace ----

HEADS = {"q": real(1, 2, 5, 4), "k": real(1, 2, 4, 7), "v": real(1, 2, 7, 2)}


@pytest.mark.parametrize("bias_learns", [False, True])
def test_attention_with_dropout(device, bias_learns):
    nodes = nodes_of(
        "p = MatMul q k; s = Mul p scale; biased = Add s bias; weights = Softmax biased;"
        "kept = Dropout weights ratio training; y = MatMul kept v"
    )
    settings = {"scale": np.float64(0.5), "ratio": f32(0.25), "training": np.array(True)}
    model = Model(nodes, HEADS | {"bias": real(2, 5, 7)}, ["y"], settings)
    check_gradients(device, model, by=[*HEADS, *["bias"] * bias_learns])
    assert "attention" in model.open("cpu").inspect("recognise", model.feed)


@pytest.mark.slow_on_gpu
def test_a_norm_and_a_softmax_that_are_spelled_out(device):
    nodes = nodes_of(
        "m = ReduceMean x last; d = Sub x m; s = Mul d d; v = ReduceMean s last; e = Add v eps;"
        "r = Sqrt e; n = Div d r; top = ReduceMax n last; low = Sub n top; ex = Exp low;"
        "total = ReduceSum ex last; y = Div ex total"
    )
    weights = {"last": i64([-1]), "eps": np.float64(0.01)}
    check_gradients(device, Model(nodes, {"x": X}, ["y", "r"], weights))


def linear_and_loss(rows, classes):
    nodes = nodes_of("t = Transpose w; p = MatMul x t; logits = Add p bias")
    nodes.append(make_node("SoftmaxCrossEntropyLoss", ["logits", "labels"], ["y"], ignore_index=-1))
    labels = np.random.default_rng(0).integers(0, classes, rows)
    labels[::7] = -1
    feed = {"x": real(rows, 2), "w": real(classes, 2), "bias": real(classes), "labels": labels}
    return Model(nodes, feed, ["y"])


@pytest.mark.slow
def test_a_linear_layer_and_its_loss_in_chunks(device):
    model = linear_and_loss(259, 4096)
    assert "loop" in model.open("cpu").inspect("arrange", model.feed)
    built = model.build("fixed")
    Slopes(*built).check_tape(*built, device)


def check_trainer(device, model, by):
    """The trainer knows its seed at once, so it puts a loss off until its gradient's turn."""
    slopes = Slopes(*model.build("fixed"), by=by)
    feed = {name: x for name, x in model.feed.items() if name not in by}
    built, _ = Model(model.nodes, feed, ["y"], {n: model.feed[n] for n in by}).build("dynamic")
    trainer = tenon.Trainer(built, loss="y", optimizer=tenon.SGD(lr=0.1), device=device)
    gradients = trainer.gradients(feed)
    slopes.compare({name: gradients[name] * slopes.seeds["y"] for name in by}, "by the trainer")
    assert trainer.step(feed) == pytest.approx(model.open(device).run(None, model.feed)[0], 1e-6)


@pytest.mark.slow
def test_the_trainer_gets_the_loss_and_its_gradients_from_one_loop(device):
    check_trainer(device, linear_and_loss(259, 4096), ["w", "bias"])


@pytest.mark.slow_on_gpu
def test_the_trainer_with_rules_that_need_the_values_of_losses(device):
    body = nodes_of("scaled = Mul item first; next = Add state scaled")
    nodes = nodes_of("p = MatMul x w; first = SoftmaxCrossEntropyLoss p labels")
    nodes.append(scan("p", "mapped", "item", nodes_of("out = Sin item"), "out"))
    nodes.append(scan("row mapped", "last", "state item", body, "next"))
    nodes += nodes_of(
        "q = Add p last; second = SoftmaxCrossEntropyLoss q labels; y = Mul first second"
    )
    feed = {"x": X, "w": W, "row": ROW, "labels": i64([0, 3, 1])}
    check_trainer(device, Model(nodes, feed, ["y"]), ["w", "row"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_weight_that_is_rounded_gets_its_sums_in_float32(device, precision):
    """Small whole numbers are exact in 16 bits, but these sums of their products are not."""
    x, g = (np.abs(whole(3000, width, dtype=np.float32)) for width in (4, 5))
    feed = {"x": x, "w": whole(5, 4, dtype=np.float32)}
    model = Model(nodes_of("t = Transpose w; y = MatMul x t"), feed, ["y"])
    program = model.open(device, precision=precision)._program
    gradients = gradients_of(program, ["y"], feed, {"y": g}, ["x", "w"])
    np.testing.assert_array_equal(gradients["w"], g.T @ x)
    np.testing.assert_array_equal(gradients["x"], g @ feed["w"])


# ---- Recomputing blocks ----


def residual_layers(count, rows, width, dtype):
    nodes, feed = [], {"x0": real(rows, width)}
    for i in range(count):
        nodes += nodes_of(
            f"n{i} = LayerNormalization x{i} gain; u{i} = MatMul n{i} up{i}; a{i} = Tanh u{i};"
            f"k{i} = Dropout a{i} ratio training; d{i} = MatMul k{i} down{i};"
            f"x{i + 1} = Add x{i} d{i}"
        )
        feed[f"up{i}"] = real(width, 4 * width, seed=i) / width
        feed[f"down{i}"] = real(4 * width, width, seed=i) / width
    weights = {"gain": np.ones(width, dtype), "ratio": f32(0.25), "training": np.array(True)}
    return Model(nodes, {n: x.astype(dtype) for n, x in feed.items()}, [f"x{count}"], weights)


def test_recomputing_blocks_saves_memory_and_changes_no_gradient(device):
    case = residual_layers(32, 256, 8, np.float32)
    model, feed = case.build("dynamic")
    seeds, gradients, peaks = {"x32": f32(real(256, 8, seed=1))}, {}, {}
    for recompute in "cheap", "blocks":
        opened = _core.open_device(device, "1")
        program = compile_program(model, opened, recompute=recompute)
        gradients[recompute] = gradients_of(program, case.outputs, feed, seeds, list(feed))
        peaks[recompute] = _core.peak_bytes(opened)
    for name, want in gradients["cheap"].items():
        assert_matches(gradients["blocks"][name], want, (0, 1e-5 * np.abs(want).max()), name)
    assert device == "reference" or peaks["blocks"] < 0.6 * peaks["cheap"]
