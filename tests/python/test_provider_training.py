"""The training operators that only the provider's schemas let ONNX Runtime load, against NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from provider_checks import operators_by_partition, provided
from small_models import build, value
from test_operators_training import derivative, labels_for, log_softmax, loss_of

SCORES = np.random.default_rng(0).standard_normal((4, 5, 2)).astype(np.float32)
LABELS = labels_for(SCORES.shape, 7)
FEED = {"scores": SCORES, "labels": LABELS, "ignored": np.array(7)}
LOSS = "SoftmaxCrossEntropyLossInternal"


def node(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs, outputs, domain="com.microsoft", **attributes)


def model_of(nodes, feed, outputs, ranked=True):
    """Nothing is declared of the outputs, so their types and shapes are the schemas'."""
    inputs = [
        value(name, x.dtype, ["n", *x.shape[1:]][: x.ndim] if ranked else None)
        for name, x in feed.items()
    ]
    model = build(nodes, inputs, outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_loss_and_its_gradient_with_the_weights_left_out(device, reduction):
    def loss(x):
        return loss_of(log_softmax(x), LABELS, None, 7, reduction)

    feed = FEED | {"dy": np.ones_like(loss(SCORES), np.float32)}
    nodes = [
        node(LOSS, ["scores", "labels", "", "ignored"], ["loss", "log_prob"], reduction=reduction),
        node(
            f"{LOSS}Grad", ["dy", "log_prob", "labels", "", "ignored"], ["dx"], reduction=reduction
        ),
    ]
    session = provided(model_of(nodes, feed, ["loss", "dx"]), device)
    assert operators_by_partition(session) == [[LOSS, f"{LOSS}Grad"]]
    shapes = [["n", 2] if reduction == "none" else [], ["n", 5, 2]]
    assert [(o.type, o.shape) for o in session.get_outputs()] == [
        ("tensor(float)", s) for s in shapes
    ]
    got, gradient = session.run(None, feed)
    np.testing.assert_allclose(got, loss(SCORES), 1e-5)
    np.testing.assert_allclose(gradient, derivative(lambda x: loss(x).sum(), SCORES), 1e-4, 1e-6)


@pytest.mark.parametrize(("ranked", "dtype"), [(True, np.float16), (False, np.float32)])
def test_onnx_runtime_s_own_nodes_may_read_the_results(device, ranked, dtype):
    feed = FEED | {"scores": SCORES.astype(dtype), "labels": LABELS.astype(np.int32)}
    nodes = [
        node(
            LOSS,
            ["scores", "labels", "", "ignored"],
            ["loss", "log_prob"],
            output_type=TensorProto.FLOAT,
        ),
        helper.make_node("Exp", ["log_prob"], ["p"]),
        helper.make_node("Shape", ["log_prob"], ["shape"]),
    ]
    model = model_of(nodes, feed, ["p", "shape"], ranked)
    p, shape = provided(model, device, alone=False, decline="Exp").run(None, feed)
    assert (p.dtype, shape.tolist()) == (np.float32, [4, 5, 2])
    np.testing.assert_allclose(p, np.exp(log_softmax(feed["scores"])), 1e-5)


def test_the_likelihood_and_the_softmax_gradients(device):
    log_prob = log_softmax(SCORES).astype(np.float32)
    feed = FEED | {"log_prob": log_prob, "p": np.exp(log_prob)}
    nodes = [
        node("NegativeLogLikelihoodLossInternal", ["log_prob", "labels", "", "ignored"], ["loss"]),
        node("SoftmaxGrad_13", ["scores", "p"], ["dx"], axis=1),
        node("LogSoftmaxGrad_13", ["scores", "log_prob"], ["d_log"], axis=1),
    ]
    loss, dx, d_log = provided(model_of(nodes, feed, ["loss", "dx", "d_log"]), device).run(
        None, feed
    )
    np.testing.assert_allclose(loss, loss_of(log_prob, LABELS, None, 7, "mean"), 1e-5)
    for got, forward in (dx, lambda x: np.exp(log_softmax(x))), (d_log, log_softmax):
        want = derivative(lambda x, forward=forward: (forward(x) * SCORES).sum(), SCORES)
        np.testing.assert_allclose(got, want, 1e-4, 1e-6)


def test_declining_one_fails_the_load_with_a_remedy(device):
    model = model_of([node(LOSS, ["scores", "labels"], ["loss", "log_prob"])], FEED, ["loss"])
    with pytest.raises(Exception, match=f"declined a node of {LOSS}.*log severity"):
        provided(model, device, alone=False, decline=LOSS)
