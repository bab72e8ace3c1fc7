"""`tenon explain`, `tenon ops`, `tenon verify --bisect`, and values that are not plain tensors."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from small_models import echo, value
from standard_cases import cases_named
from test_command import in_a_folder_with_a_model, load_saved, report, save_proto, tenon
from text_models import parse

__all__ = ["in_a_folder_with_a_model"]

PAGE = Path(__file__).parents[2] / "docs" / "operator-list.md"


def write(text):
    Path("m.onnx").write_bytes(parse(text))


# ---- explain and ops ----


def test_explain_leads_with_its_verdict():
    lines = tenon("explain", "model.onnx", "--device", "cuda").stdout.splitlines()
    assert lines[0].startswith("Runs wholly on cuda: 3 nodes become")
    assert '  fused     "y" (Add) -> float32[rows, 4] in step 0' in lines
    assert "Nodes:" not in tenon("explain", "model.onnx", "--brief").stdout
    assert report("explain", "model.onnx", "x=x.npy", "--device", "cpu")["verdict"] == "runs"


def test_explain_fails_for_a_model_that_cannot_run():
    write("g (float[n] x, float[m] w) => (y, z) { y = Imagine(x) z = Add(x, w) }")
    text = tenon("explain", "m.onnx", "--html", "page.html", status=1).stdout
    assert '"y" (Imagine): Tenon does not support' in text
    assert "Remedy: export the model without it" in text
    assert Path("page.html").read_text().startswith("<!DOCTYPE html>")
    refusals = report("explain", "m.onnx", "--dim", "n=2", "--dim", "m=3", status=1)["refusals"]
    assert [each["status"] for each in refusals] == ["unsupported", "invalid_argument"]
    assert "cannot write" in tenon("explain", "m.onnx", "--html", "no/page.html", status=2).stderr


def test_ops_and_the_docs_come_from_the_table():
    listed = {(each["domain"], each["name"]): each for each in report("ops")["operators"]}
    assert listed["", "Gelu"]["first_opset"] == 20
    assert listed["", "Unique"]["on_host"] == "always"
    assert len(tenon("ops").stdout.splitlines()) == len(listed) + 1
    assert PAGE.read_text().endswith(tenon("ops", "--markdown").stdout), "run `make docs`"


# ---- verify --bisect ----

CHAIN = "a = Tanh(x) b = Sin(a) {} e = Neg(d) y = Add(e, a)"


def test_bisect_blames_a_pass():
    # Unfused, the product overflows float16. A fused kernel keeps it in float32.
    write(
        "g (float16[8] x) => (y) { k = Constant<value_float = 60000.0>() big = Cast<to = 10>(k) "
        + CHAIN.format("p = Mul(b, big) c = Mul(p, big) d = Div(c, big)")
        + "}"
    )
    found = report("verify", "m.onnx", "--bisect", "--device", "cpu", status=1)["bisect"]
    assert (found["node"], found["pass"]) == ("d", "fuse")


def test_bisect_blames_the_precision():
    write("g (float[64, 64] x) => (y) {" + CHAIN.format("d = MatMul(b, x)") + "}")
    arguments = "verify", "m.onnx", "--bisect", "--device", "cpu"
    assert "nothing to find" in tenon(*arguments).stdout
    text = tenon(*arguments, "--precision", "bf16", status=1).stdout
    assert 'node "d" (MatMul) is the first to leave the reference' in text
    assert "the cause is --precision bf16" in text


def test_bisect_looks_back_through_a_sequence():
    write("""g (float[64, 64] x) => (y) <int64 first = {0}> { d = MatMul(x, x)
        s = SplitToSequence(d) t = SequenceErase(s, first) u = SequenceErase(t, first)
        y = ConcatFromSequence<axis = 0>(u) }""")
    arguments = "verify", "m.onnx", "--bisect", "--device", "cpu", "--precision", "bf16"
    assert report(*arguments, status=1)["bisect"]["node"] == "d"


def test_bisect_finds_the_first_nan_and_passes_over_a_harmless_infinity():
    write("""g (float[8] x) => (y) { zero = Sub(x, x) harmless = Log(zero) none = Exp(harmless)
        huge = Div(x, none) bad = Mul(huge, zero) later = Neg(bad) y = Add(later, x) }""")
    found = report("verify", "m.onnx", "--bisect", "--device", "cpu")["bisect"]
    assert (found["node"], found["infinity_from"], found["pass"]) == ("bad", "huge", None)


def test_bisect_says_when_only_the_case_disagrees():
    save_proto("test_data_set_0/input_0.pb", np.load("x.npy"))
    save_proto("test_data_set_0/output_0.pb", np.zeros((2, 4), np.float32))
    assert "no node is to blame" in tenon("verify", ".", "--bisect", status=1).stdout


# ---- Other values ----


@pytest.mark.parametrize(
    "start",
    [
        "test_cast_FLOAT_to_FLOAT8E4M3FNUZ",
        "test_cast_FLOAT_to_INT4",
        "test_identity_opt",
        "test_sequence_map_add_2_sequences",
        "test_string_concat_utf8",
    ],
)
def test_verify_takes_every_kind_of_value(start):
    assert report("verify", str(cases_named(start)[0].folder))["passed"]


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint2"]
)
def test_narrow_types_are_shown_and_saved(name):
    x = np.array([1, 2, 1, -2, 0]).astype(getattr(ml_dtypes, name))
    onnx.save(echo(value("x", x.dtype, [5])), "m.onnx")
    save_proto("x.pb", x)
    (output,) = report("run", "m.onnx", "x.pb", "--save", "out")["outputs"]
    np.testing.assert_array_equal(np.array(output["first"], float), x.astype(float))
    assert load_saved(output["file"]).tobytes() == x.tobytes()


@pytest.mark.parametrize("form", ["<U", ">U", "S"])
def test_strings_come_from_npy_files(form):
    words = np.array([["a\n", "", "bcd"], ["é€\N{PILE OF POO}", "y", "z"]]).T
    np.save("x.npy", np.char.encode(words) if form == "S" else words.astype(f"{form}3"))
    onnx.save(echo(value("x", object, [3, 2])), "m.onnx")
    (output,) = report("run", "m.onnx", "x.npy", "--save", "out")["outputs"]
    assert output["first"] == words.ravel().tolist()
    assert load_saved(output["file"]).tolist() == words.tolist()


def test_a_container_is_shown_as_its_tensors():
    model = onnx.load_from_string(parse("g (float[2, 3] x) => (y) { y = SplitToSequence(x) }"))
    model.graph.output[0].CopyFrom(helper.make_tensor_sequence_value_info("y", 1, None))
    onnx.save(model, "m.onnx")
    outputs = report("run", "m.onnx", "x.npy")["outputs"]
    assert [(y["name"], y["first"]) for y in outputs] == [("y.0", [1, -2, 3]), ("y.1", [-4, 5, -6])]
    assert "y: sequence of float32" in tenon("inspect", "m.onnx").stdout
