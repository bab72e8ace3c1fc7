"""What the tests of strings and of ai.onnx.ml share."""

import numpy as np
import onnx
import pytest

import tenon
from operator_checks import Node

ML = "ai.onnx.ml"


def text(values):
    return np.array(values, object)


class Ml(Node):
    """An operator of ai.onnx.ml, in one `version` of that domain."""

    def __init__(self, op_type, *operands, version=1, **attributes):
        super().__init__(op_type, *operands, domain=ML, **attributes)
        self.version = version

    def build(self, form):
        content, feed = super().build(form)
        model = onnx.load_from_string(content)
        next(each for each in model.opset_import if each.domain == ML).version = self.version
        return model.SerializeToString(), feed


def assert_refused(node, device, message):
    with pytest.raises(tenon.Error, match=f'node "n" .*{message}'):
        node.run(device)
