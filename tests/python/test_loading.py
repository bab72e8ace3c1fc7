"""Files that are large, split or damaged, and inputs that a model cannot take."""

import pickle
import re
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import tenon
from small_models import BIAS, TABLE, WEIGHT, build, echo, external_tensor, linear, lookup, value

X = np.array([[1, -2, 3]], np.float32)
Y = X @ WEIGHT + BIAS
BEYOND_32_BITS = 2**32 + 12


def open_session(source, **options):
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    return tenon.InferenceSession(source, device="cpu", **options)


def assert_is_linear(session):
    assert_array_equal(session.run(["y"], {"x": X})[0], Y)


def save_split(folder, **options):
    path = folder / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, size_threshold=0, **options)
    return path


def test_loads_paths_and_bytes(tmp_path, monkeypatch):
    content, path = linear().SerializeToString(), tmp_path / "modèle 1.onnx"
    path.write_bytes(content)
    monkeypatch.chdir(tmp_path)
    for source in (path, str(path), path.name, content, memoryview(content)):
        assert_is_linear(open_session(source))
    mutable = bytearray(content)
    session = open_session(mutable)
    mutable[:] = bytes(len(mutable))
    assert_is_linear(session)


@pytest.mark.parametrize("options", [{"location": "weights"}, {"all_tensors_to_one_file": False}])
def test_loads_external_data(tmp_path, options):
    assert_is_linear(open_session(save_split(tmp_path, **options)))


def test_bytes_find_external_data_only_in_a_named_folder(tmp_path):
    content = save_split(tmp_path, location="weights").read_bytes()
    with pytest.raises(tenon.InvalidArgumentError, match="by its path"):
        open_session(content)
    options = tenon.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(tmp_path)
    )
    assert_is_linear(open_session(content, sess_options=options))


def test_names_a_short_or_missing_weights_file(tmp_path):
    path, weights = save_split(tmp_path, location="weights"), tmp_path / "weights"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(tenon.InvalidModelError, match=r'"bias".*"weights".*cut off'):
        open_session(path)
    weights.unlink()
    with pytest.raises(tenon.FileError, match='weights file "weights", which is missing'):
        open_session(path)


@pytest.mark.parametrize("offset", [1, BEYOND_32_BITS])
def test_reads_external_data_at_any_offset(tmp_path, offset):
    model = linear()
    model.graph.initializer[0].CopyFrom(
        external_tensor("weight", np.float32, WEIGHT.shape, "weights", offset)
    )
    with (tmp_path / "weights").open("wb") as file:
        file.seek(offset)
        file.write(WEIGHT.tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_is_linear(open_session(tmp_path / "model.onnx"))


def field_header(number, length):
    """The tag and length of a field of bytes. Protobuf itself cannot write a 2 GB one."""
    groups = [length >> shift & 127 for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])


def test_loads_a_single_file_over_4_gb(tmp_path):
    """A huge, unused initializer, which is a hole in the file, lies before all that is used."""
    model = linear()
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    huge = onnx.TensorProto(name="huge", data_type=onnx.TensorProto.UINT8, dims=[BEYOND_32_BITS])
    head = huge.SerializeToString() + field_header(9, BEYOND_32_BITS)
    head = field_header(5, len(head) + BEYOND_32_BITS) + head
    with (tmp_path / "model.onnx").open("wb") as file:
        file.write(field_header(7, len(head) + BEYOND_32_BITS + len(graph)) + head)
        file.seek(BEYOND_32_BITS, 1)
        file.write(graph + model.SerializeToString())
    assert_is_linear(open_session(tmp_path / "model.onnx"))


def test_gathers_from_the_end_of_a_table_over_2_gb(tmp_path):
    rows, model = 2**27 + 10, lookup()
    model.graph.initializer[0].CopyFrom(external_tensor("table", np.float32, [rows, 4], "table"))
    with (tmp_path / "table").open("wb") as file:
        file.seek(rows * 16 - TABLE.nbytes)
        file.write(TABLE.tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (found,) = open_session(tmp_path / "model.onnx").run(None, {"ids": [rows - 1, 0, -10]})
    assert_array_equal(found, [TABLE[9], np.zeros(4), TABLE[0]])


@pytest.mark.parametrize(
    "name", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "bfloat16", "float64"]
)
def test_reads_weights_in_typed_fields(name):
    weight = (np.arange(6) * 25 - (0 if name.startswith("u") else 50)).astype(name)
    dtype = helper.np_dtype_to_tensor_dtype(weight.dtype)
    model = build([helper.make_node("Identity", ["w"], ["y"])], [], ["y"])
    model.graph.initializer.append(helper.make_tensor("w", dtype, [6], weight))
    assert not model.graph.initializer[0].raw_data
    assert_array_equal(open_session(model).run(None, {})[0], weight, strict=True)


def test_runs_sparse_weights_and_unsorted_nodes():
    model = linear()
    model.graph.node.reverse()
    del model.graph.initializer[0]
    values = numpy_helper.from_array(WEIGHT[WEIGHT != 0], "weight")
    indices = numpy_helper.from_array(np.argwhere(WEIGHT))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, WEIGHT.shape))
    assert_is_linear(open_session(model))


def test_names_need_not_be_utf8():
    content = echo(value("n@me", np.int8, [1])).SerializeToString().replace(b"@", b"\xff")
    session = open_session(content)
    assert session.run(None, {session.get_inputs()[0].name: [7]})[0] == [7]
    with pytest.raises(tenon.InvalidArgumentError):
        session.run(None, {})


def test_refuses_every_truncation():
    content = linear().SerializeToString()
    for size in range(len(content)):
        with pytest.raises(tenon.InvalidModelError, match=r"cut off|empty"):
            open_session(content[:size])


def test_a_damaged_file_is_refused_or_runs():
    content, outcomes = linear().SerializeToString(), set()
    for position in range(len(content)):
        for bit in (0, 1, 3, 7):
            damaged = bytearray(content)
            damaged[position] ^= 1 << bit
            try:
                open_session(damaged, threads=1).run(None, {"x": X})
                outcomes.add(None)
            except tenon.Error as error:
                outcomes.add(type(error))
    refusals = {tenon.InvalidModelError, tenon.InvalidArgumentError, tenon.UnsupportedError}
    assert outcomes == {None, *refusals}


def test_names_files_that_are_not_models(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"weight": 1}))
    np.save(tmp_path / "x.npy", X)
    for name, phrase in {"model.pt": "PyTorch", "model.pkl": "pickle", "x.npy": "NumPy"}.items():
        with pytest.raises(tenon.InvalidModelError, match=f"{name}: .*{phrase}"):
            open_session(tmp_path / name)
    with pytest.raises(tenon.FileError, match=r"absent\.onnx"):
        open_session(tmp_path / "absent.onnx")
    for source, phrase in ((None, "path or bytes"), (linear(), "Serialize"), ("a\0", "zero byte")):
        with pytest.raises(tenon.InvalidArgumentError, match=phrase):
            tenon.InferenceSession(source)


def test_names_an_unsupported_operator_or_opset():
    model = linear()
    model.graph.node[2].op_type, model.graph.node[2].name = "Teleport", "third"
    with pytest.raises(tenon.UnsupportedError, match=r"third.*Teleport"):
        open_session(model)
    model.opset_import[0].version = 99
    with pytest.raises(tenon.UnsupportedError, match=r"opset 99.*version_converter"):
        open_session(model)


@pytest.mark.parametrize(
    ("outputs", "feed", "phrases"),
    [
        (None, {}, ['"x"']),
        (None, {"z": X}, ['"z"', "x"]),
        (None, {"x": X, "weight": WEIGHT}, ['"weight"']),
        (None, {"x": X.astype(np.float64)}, ['"x"', "float64", "float32"]),
        (None, {"x": X.astype(np.complex64)}, ['"x"', "complex64"]),
        (None, {"x": np.array([["a"]])}, ['"x"', "is string"]),
        (None, {"x": X[0]}, ['"x"', "[3]"]),
        (None, {"x": np.zeros((1,) * 17, np.float32)}, ['"x"', "17 axes"]),
        (None, {"x": np.zeros((2, 5), np.float32)}, ['"x"', "5", "3"]),
        (None, {"x": X, "bias": BIAS[:3]}, ['"bias"']),
        (None, {"x\0": X}, ["x\\x00"]),
        (None, {0: X}, ["strings"]),
        (None, [X], ["dict"]),
        (["product"], {"x": X}, ['"product"']),
        ("y", {"x": X}, ["list of names"]),
        ([0], {"x": X}, ["strings"]),
    ],
)
def test_a_bad_call_is_explained_and_the_model_stays_usable(outputs, feed, phrases):
    session = open_session(linear())
    for _ in ("before any run", "after a good one"):
        with pytest.raises(tenon.InvalidArgumentError) as caught:
            session.run(outputs, feed)
        assert [phrase for phrase in phrases if phrase not in str(caught.value)] == []
        assert_is_linear(session)


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_explained_and_the_model_stays_usable(index):
    session = open_session(lookup())
    with pytest.raises(tenon.InvalidArgumentError, match=f"embed.*{re.escape(str(index))}"):
        session.run(None, {"ids": [1, index]})
    assert_array_equal(session.run(None, {"ids": [9, -10]})[0], TABLE[[9, 0]])


def test_errors_survive_pickling():
    with pytest.raises(tenon.Error) as caught:
        open_session(b"")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (tenon.InvalidModelError, str(caught.value))
