"""The pass that keeps channels last, on random image networks, against the reference evaluator."""

import random
import re

import numpy as np
import pytest
from onnx import helper

import tenon
from operator_checks import normal
from small_models import build, value


class Network:
    """Each layer follows `last`, which has `channels`. Heights and widths are dynamic."""

    def __init__(self, seed, channels):
        self.random = random.Random(seed)
        self.nodes, self.weights, self.last, self.channels = [], {}, "x", channels

    def add(self, op_type, *operands, **attributes):
        names = [x if isinstance(x, str) else self.weight(x) for x in operands]
        self.last = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [self.last], **attributes))
        return self.last

    def weight(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        return name

    def filter(self, *shape):
        return normal(*shape, seed=len(self.weights)) / np.float32(np.prod(shape[1:]) ** 0.5)

    def convolution(self, channels=None, stride=None):
        kernel = self.random.choice([1, 1, 3, 3, 5])
        groups = self.random.choice(
            [g for g in (1, 1, 2, self.channels) if self.channels % g == 0 == (channels or 0) % g]
        )
        channels = channels or groups * self.random.choice([1, 2] if groups > 2 else [2, 9, 16])
        w = self.filter(channels, self.channels // groups, kernel, kernel)
        strides = [stride or self.random.choice([1, 1, 2])] * 2
        self.add(
            "Conv",
            self.last,
            w,
            normal(channels),
            group=groups,
            strides=strides,
            pads=[kernel // 2] * 4,
        )
        self.channels = channels

    def residual(self):
        source = self.last
        self.convolution(self.channels, stride=1)
        self.add("Relu", self.add("Add", self.last, source))

    def branch(self):
        source, channels = self.last, self.channels
        self.convolution(stride=1)
        self.add("Concat", source, self.last, axis=1)
        self.channels += channels

    def pool(self):
        self.add(
            self.random.choice(["MaxPool", "AveragePool"]),
            self.last,
            kernel_shape=[3, 2],
            pads=[1] * 4,
            strides=[2, 1],
        )

    def gate(self):
        source = self.last
        self.add("GlobalAveragePool", source)
        self.convolution(self.channels, stride=1)
        self.add("Mul", source, self.add("Sigmoid", self.last))

    def resize(self):
        self.add(
            "Resize",
            self.last,
            "",
            np.float32([1, 1, 2, 1.5]),
            mode=self.random.choice(["nearest", "linear"]),
        )

    def transposed_convolution(self):
        self.add("ConvTranspose", self.last, self.filter(self.channels, 6, 3, 3), strides=[2, 1])
        self.channels = 6

    def shuffle(self):
        if self.channels % 2 == 0:
            shape = self.add("Shape", source := self.last)
            self.add(
                "Transpose",
                self.add("Reshape", source, [0, 2, self.channels // 2, -1]),
                perm=[0, 2, 1, 3],
            )
            self.add("Reshape", self.last, shape)

    def cut(self):
        self.add("Slice", self.last, [-1, 0], [-1000, 1000], [1, 3], [-1, 2])

    def along_an_axis(self):
        axis = self.random.randrange(4)
        if self.random.randrange(2):
            self.add("Softmax", self.last, axis=axis)
        else:
            self.add("Concat", self.last, self.add("ReduceMax", self.last, [axis]), axis=axis)
            self.channels += axis == 1

    def normalize(self):
        self.add(
            "InstanceNormalization",
            self.last,
            normal(self.channels),
            normal(self.channels),
            epsilon=0.1,
        )

    def model(self, channels, outputs):
        inputs = [value("x", np.float32, ["n", channels, "h", "w"])]
        return build(self.nodes, inputs, outputs, self.weights).SerializeToString()


LAYERS = [Network.convolution, Network.residual, Network.branch, Network.pool, Network.gate]
ODD_LAYERS = [Network.resize, Network.transposed_convolution, Network.shuffle, Network.cut]
ODD_LAYERS += [Network.along_an_axis, Network.normalize]


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_networks(device, seed):
    net = Network(seed, channels := [3, 16][seed % 2])
    net.convolution()
    outputs = []
    for _ in range(5):
        net.random.choice(LAYERS + ODD_LAYERS)(net)
        outputs += [net.last] * (net.random.randrange(4) == 0)
    model = net.model(channels, list(dict.fromkeys([*outputs, net.last])))
    session, reference = (
        tenon.InferenceSession(model, device=name) for name in (device, "reference")
    )
    for shape in ((2, channels, 5, 7), (1, channels, 6, 1)):
        feed = {"x": normal(*shape)}
        for got, expected in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def test_only_the_input_of_an_ordinary_network_is_transposed():
    net = Network(0, 3)
    for layer in LAYERS * 2:
        layer(net)
    net.add("GlobalAveragePool", net.last)
    session = tenon.InferenceSession(net.model(3, [net.last]), device="cpu")
    kernels = session.inspect("kernels", {"x": normal(2, 3, 20, 22)})
    # Of the kernels that reduce nothing, the loads whose last loop has a stride other than 0 or 1.
    loops = re.findall(r"^    for \[(.*)\]\n((?:        .*\n)+)", kernels, re.MULTILINE)
    lasts = [
        (re.sub(r"\(.*?\)", "", sizes).count(","), body)
        for sizes, body in loops
        if "] and" not in sizes
    ]
    strided = [load for last, body in lasts for load in re.findall(rf"= b\d+\[.*i{last}\*.*", body)]
    assert len(lasts) > 10 and len(strided) == 1, strided
