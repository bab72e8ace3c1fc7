"""The published files of all-MiniLM-L6-v2, and what ONNX Runtime's own tools make of them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon

pytestmark = [pytest.mark.extra, pytest.mark.slow_on_gpu]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A compiler turns a model into a plan of fused kernels.",
    "The ferry to the island leaves at a quarter past nine, unless the fog has not lifted by then.",
    "Where can I buy bread?",
    "Quantization trades a little accuracy for a file that is four times smaller.",
]
LEVELS = onnxruntime.GraphOptimizationLevel


def download(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(REPOSITORY, name)
    except (OSError, hub.errors.EntryNotFoundError) as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="module")
def feed():
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.int64([getattr(e, field) for e in encoded]) for name, field in fields.items()}


def open_onnxruntime(model, level=LEVELS.ORT_DISABLE_ALL, saved_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    options.optimized_model_filepath, options.log_severity_level = saved_as, 3
    # Without VNNI, its usual products of uint8 and int8 saturate.
    options.add_session_config_entry("session.x64quantprecision", str(int(not saved_as)))
    return onnxruntime.InferenceSession(model, options)


def distance(got, want, feed):
    """The relative root-mean-square difference, over the tokens that are not padding."""
    real = feed["attention_mask"] == 1
    got, want = got[real].astype(float), want[real].astype(float)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def check(device, path, feed):
    (want,) = open_onnxruntime(path).run(None, feed)
    session = tenon.InferenceSession(path, device=device)
    (got,) = session.run(None, feed)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert session.inspect("plan", feed).count(": attention") == 6

    graph = onnx.load(path).graph
    if any(node.op_type.startswith("DynamicQuantize") for node in graph.node):
        # A last bit can move an activation by a whole step, which moves many in the next layer,
        # until two sound runtimes round independently. They still share the weights' rounding,
        # so they stay well within the error of quantizing. The integer layers are exact: see below.
        (exact,) = open_onnxruntime(download("onnx/model.onnx")).run(None, feed)
        error = distance(want, exact, feed)
        assert distance(got, exact, feed) < 1.1 * error
        bound = error / 2
    else:
        is_half = any(x.data_type == onnx.TensorProto.FLOAT16 for x in graph.initializer)
        bound = 5e-3 if is_half else 1e-5  # about 10 roundings, or 200
    print(f"differs by {distance(got, want, feed):.2g}, of {bound:.2g}")
    assert distance(got, want, feed) < bound


def test_published_files(device, feed):
    from huggingface_hub import list_repo_files

    names = [name for name in list_repo_files(REPOSITORY) if name.endswith(".onnx")]
    assert "onnx/model_quantized.onnx" in names
    for name in names:
        print(name, end=" ")
        check(device, download(name), feed)


def test_integer_layers_agree_exactly(device, feed):
    """Each quantization and its products, from the very floats that ONNX Runtime gave it."""
    model = onnx.load(download("onnx/model_quantized.onnx"))
    kinds = ("DynamicQuantizeLinear", "MatMulInteger")
    nodes = [node for node in model.graph.node if node.op_type in kinds]
    inputs = [node.input[0] for node in nodes if node.op_type == kinds[0]]
    outputs = [name for node in nodes for name in node.output]
    declared = [onnx.helper.make_empty_tensor_value_info(name) for name in inputs + outputs]
    model.graph.output.extend(declared)
    values = open_onnxruntime(model.SerializeToString()).run(inputs + outputs, feed)
    values = dict(zip(inputs + outputs, values, strict=True))

    infos = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, values[name].shape)
        for name in inputs
    ]
    weights = model.graph.initializer
    graph = onnx.helper.make_graph(nodes, "layers", infos, declared[len(inputs) :], weights)
    layers = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=10)
    session = tenon.InferenceSession(layers.SerializeToString(), device=device)
    results = session.run(outputs, {name: values[name] for name in inputs})
    for name, got in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(got, values[name], name)


def optimised(source, path):
    open_onnxruntime(source, LEVELS.ORT_ENABLE_EXTENDED, path)


def with_fused_attention(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(path)


def in_float16(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(source, num_heads=12, hidden_size=384, opt_level=0)
    model.convert_float_to_float16()
    model.save_model_to_file(path)


def in_four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


def in_normal_levels(source, path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


@pytest.mark.parametrize(
    ("variant", "tool", "operator"),
    [
        ("", optimised, "BiasGelu"),
        ("_quantized", optimised, "DynamicQuantizeMatMul"),
        ("", with_fused_attention, "Attention"),
        ("", in_float16, "SkipLayerNormalization"),
        ("", in_four_bits, "MatMulNBits"),
        ("", in_normal_levels, "MatMulBnb4"),
    ],
)
def test_converted_file(device, feed, tmp_path, variant, tool, operator):
    path = str(tmp_path / "model.onnx")
    tool(download(f"onnx/model{variant}.onnx"), path)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    check(device, path, feed)
