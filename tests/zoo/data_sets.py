"""A case's inputs and expected outputs on disk, and how a runtime is held to them."""

import numpy as np
import onnx
from onnx import numpy_helper


def write_tensors(folder, kind, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for index, (name, array) in enumerate(arrays.items()):
        onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{kind}_{index}.pb")


def read_tensors(folder, kind):
    tensors = map(onnx.load_tensor, sorted(folder.glob(f"{kind}_*.pb")))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def assert_close(got, want, what):
    """The float32 bounds of `tenon verify`. A sum's rounding error follows its largest terms, not
    its result, so the absolute bound grows with the tensor's peak."""
    assert np.isfinite(want).all(), f"the expected {what} is not finite"
    atol = 1e-5 + 2e-5 * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=atol, err_msg=what, strict=True)


def check_case(session, case):
    """Runs all of a case's data sets, in order, on one session of Tenon or ONNX Runtime."""
    folders = sorted(case.glob("test_data_set_*"))
    assert folders, f"{case} has no data sets"
    for folder in folders:
        wanted = read_tensors(folder, "output")
        results = session.run(list(wanted), read_tensors(folder, "input"))
        for (name, want), got in zip(wanted.items(), results, strict=True):
            assert_close(got, want, f"{name} of {case.name}/{folder.name}")
