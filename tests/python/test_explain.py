"""tenon.explain: what it says, and that compiling and running agree with it."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from onnx import helper

import tenon
from operator_checks import i64, normal
from small_models import build, external_tensor, linear, value
from standard_cases import all_cases, with_named_axes
from test_operators_edge_cases import all_models as edge_models
from text_models import parse

pytestmark = pytest.mark.filterwarnings("ignore:.*no GPU kernel")

STATUSES = {
    tenon.InvalidArgumentError: "invalid_argument",
    tenon.InvalidModelError: "invalid_model",
    tenon.UnsupportedError: "unsupported",
}


def explain(text, device="cuda", **options):
    return tenon.explain(parse(text), device, **options)


def by_type(report):
    return {node.op_type: node for node in report.nodes}


# ---- Agreement ----


def compare_with_reality(model, feed, device, strict, **examples):
    """The verdict, once a run has been seen to bear it out."""
    report = tenon.explain(model, device, strict=strict, **examples)
    try:
        tenon.InferenceSession(model, device, 1, strict).run(None, feed)
    except tenon.Error as error:
        assert report.verdict != "runs", error
        said = [(each.status, each.message) for each in report.refusals]
        assert report.verdict == "may_run" or (STATUSES[type(error)], str(error)) in said
    else:
        assert report.verdict != "cannot_run", report.to_text(brief=True)
    return report.verdict


@pytest.fixture
def planned_device(device):
    if device == "reference":
        pytest.skip("the reference evaluator has no plans")
    return device


@pytest.mark.unsampled
def test_explain_agrees_with_reality(planned_device, sample):
    """A GPU is strict here, so that there is more to refuse."""
    # What is wrong with this one lies in its input's elements, which no report sees.
    cases = [case for case in all_cases()[::sample] if "jpeg2k" not in case.name]
    models = [(case.name, case.model().SerializeToString(), case.feed) for case in cases]
    verdicts = {}
    for name, model, feed in [*models, *edge_models()[::sample]]:
        try:
            verdicts[name] = compare_with_reality(model, feed, planned_device, strict=True)
        except AssertionError as error:
            verdicts[name] = f"disagrees: {error}"
    assert {name: v for name, v in verdicts.items() if v not in ("runs", "cannot_run")} == {}
    assert planned_device != "cpu" or set(verdicts.values()) == {"runs"}


@pytest.mark.unsampled
def test_made_up_sizes_lead_to_no_false_refusal(sample):
    """Each axis has a name of its own here, so every relation between them has to be found."""
    verdicts = {}
    for case in all_cases()[::sample]:
        model = with_named_axes(case.model()).SerializeToString()
        verdicts[case.name] = tenon.explain(model, "cpu").verdict
        given = tenon.explain(model, "cpu", inputs=case.feed)
        assert given.runs, f"{case.name}: {given.to_text(brief=True)}"
    assert [name for name, verdict in verdicts.items() if verdict == "cannot_run"] == []
    assert list(verdicts.values()).count("runs") > 0.75 * len(verdicts)


@pytest.mark.parametrize(
    ("template", "good", "bad", "words"),
    [
        ("(float[2] x) => (y) {{ c = Cast<to = {}>(x) y = Sqrt(c) }}", 10, 7, "for int64"),
        ("(float[2] x) => (y) {{ c = Cast<to = {}>(x) y = Neg(c) }}", 1, 17, "float8_e4m3fn"),
        ("(float[2] x) => (y) {{ y = Cast<to = {}>(x) }}", 11, 14, "complex64"),
        ("(float[2] x) => (y) {{ y = Softmax<axis = {}>(x) }}", 0, 1, "axis 1 does not exist"),
        ('(float[2] x) => (y) {{ y = Gelu<approximate = "{}">(x) }}', "tanh", "fast", '"fast"'),
        ("(float[2] x) => (y) <float[{0}] w = {{1, 2, 3}}> {{ y = Add(x, w) }}", "3, 1", 3, "or 1"),
    ],
)
def test_one_operator_is_taken_here_and_refused_there(planned_device, template, good, bad, words):
    feed, models = {"x": normal(2)}, [parse("g " + template.format(x)) for x in (good, bad)]
    verdicts = [compare_with_reality(model, feed, planned_device, False) for model in models]
    assert verdicts == ["runs", "cannot_run"]
    refused = tenon.explain(models[1], planned_device).nodes[-1]
    assert (refused.placement, words in refused.reason) == ("refused", True)
    assert refused.remedy


# ---- What it says ----


def test_a_reshape_whose_target_comes_from_shape():
    report = explain("""g (float[batch, seq, 96] x) => (y) <int64[2] rest = {-1, 32}> {
        front = Shape<end = 1>(x) target = Concat<axis = 0>(front, rest)
        heads = Reshape(x, target) y = Relu(heads) }""")
    assert report.summary == "Runs wholly on cuda: 4 nodes become 1 kernel."
    assert [node.placement for node in report.nodes] == ["folded", "folded", "fused", "fused"]
    assert by_type(report)["Reshape"].outputs[0].type == "float32[batch, 3*seq, 32]"
    assert report.outputs == [("y", "float32[batch, 3*seq, 32]")]
    assert (report.copies, report.requirements) == ([], [])


def test_fused_nodes_share_their_step():
    report = tenon.explain(linear().SerializeToString(), "cpu")
    product, total, _ = report.nodes
    assert product.steps == total.steps
    step = report.steps[product.steps[0]]
    assert (step.kind, step.nodes[:2]) == ("matmul", [0, 1])


def test_requirements_are_in_the_names_of_the_inputs():
    text = """g (float[past] old, float[seq] new, float[total] mask, float[a, b] pairs) => (y, z)
        <int64[2] target = {-1, 8}> {
        all = Concat<axis = 0>(old, new) y = Add(all, mask) z = Reshape(pairs, target) }"""
    report = explain(text)
    assert report.runs
    sums, eighths = report.requirements
    assert set(re.split(r" [=+] ", sums.relation)) == {"past", "seq", "total"}
    assert report.nodes[sums.node].op_type == "Add"
    assert "floordiv" in eighths.relation
    wrong = explain(text, dims={"past": 3, "seq": 4, "total": 8})
    assert [report.nodes[each.node].op_type for each in wrong.refusals] == ["Add"]
    assert explain(text, dims={"past": 3, "total": 8}).runs


def test_an_axis_that_must_be_1_is_found():
    report = explain("g (float[n, 3] x) => (y) <int64[1] a = {0}> { y = Squeeze(x, a) }")
    assert (report.runs, report.requirements[0].relation) == (True, "n = 1")


def test_every_refusal_is_listed_and_the_rest_is_planned():
    model = onnx.load_from_string(
        parse("""g (float[n, 4] x) => (y, z) <float[n, 8] a> {
        e = Exp(x) a = Imagine(e) b = Relu(a) c = Softmax<axis = 5>(b) y = Neg(c) z = Tanh(b)
        spare = Dream(x) idle = Abs(x) }""")
    )
    report = tenon.explain(model.SerializeToString(), "cuda")
    assert report.summary == "Cannot run on cuda: 3 refusals, and 1 node is undecided."
    assert {node.op_type: node.placement for node in report.nodes} == {
        **dict.fromkeys(["Imagine", "Softmax", "Dream"], "refused"),
        **dict.fromkeys(["Exp", "Relu", "Tanh"], "fused"),
        "Neg": "undecided",
        "Abs": "unused",
    }
    assert [each.status for each in report.refusals] == [
        "unsupported",
        "invalid_model",
        "unsupported",
    ]
    assert report.outputs == [("y", ""), ("z", "float32[n, 8]")]


@pytest.mark.parametrize("lacking", [onnx.TensorProto.COMPLEX128, 256, 2**31 - 1])
@pytest.mark.parametrize("role", ["input", "output"])
def test_a_type_that_tenon_lacks_is_refused_anywhere_in_a_declaration(role, lacking):
    def optionals(dtype):
        tensor, floats = (helper.make_tensor_type_proto(each, []) for each in (dtype, 1))
        held = [tensor, helper.make_sequence_type_proto(tensor)]
        held += [helper.make_map_type_proto(7, tensor), helper.make_map_type_proto(dtype, floats)]
        return [helper.make_optional_type_proto(each) for each in held]

    for good, bad in zip(optionals(7), optionals(lacking), strict=True):
        x, y = (bad, good) if role == "input" else (good, bad)
        # With no type for its elements, the input is left out, and so the output is absent.
        x = x if role == "input" else optionals(0)[0]
        values = [helper.make_value_info("x", x)], [helper.make_value_info("y", y)]
        model = build([helper.make_node("Identity", ["x"], ["y"])], *values).SerializeToString()
        assert "which Tenon lacks" in tenon.explain(model, "cpu").refusals[0].message
        with pytest.raises(tenon.UnsupportedError, match=f"{role} .* which Tenon lacks"):
            tenon.InferenceSession(model, device="cpu")


def test_refusals_inside_subgraphs():
    report = explain("""g (bool c, float[2] x) => (y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Imagine(x) },
        else_branch = e () => (float[2] b) { b = Softmax<axis = 3>(x) } > }""")
    nodes = by_type(report)
    assert [nodes[name].parent for name in ("If", "Imagine", "Softmax")] == [None, 0, 0]
    assert (len(report.refusals), nodes["If"].placement) == (2, "control")
    assert [(copy.to, copy.type) for copy in report.copies] == [("host", "bool[]")]


@pytest.mark.parametrize(
    "node",
    [
        """If(c) <then_branch = t () => (a) { a = Reshape(x, three) },
            else_branch = e () => (b) { b = Neg(x) }>""",
        """Loop(n, c, x) <body = b (int64 i, bool on, v) => (on, a) { a = Reshape(v, three) }>""",
    ],
)
def test_a_node_that_fails_in_the_runs_that_reach_it(node):
    report = explain(f"""g (bool c, int64 n, float[2] x) => (y) {{
        three = Constant<value_ints = [3]>() y = {node} }}""")
    reshape = by_type(report)["Reshape"]
    assert (report.verdict, reshape.placement) == ("may_run", "undecided")
    assert "number of elements" in reshape.reason


def test_a_failure_on_the_first_trip_of_a_loop_whose_values_grow():
    report = explain("""g (float[2] x) => (y) <int64 n = {2}, int64[1] three = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, v) => (on, w) {
            a = Reshape(v, three) w = Concat<axis = 0>(v, x) }> }""")
    assert (report.verdict, by_type(report)["Reshape"].placement) == ("cannot_run", "refused")


def test_an_optional_input_is_taken_as_present_unless_an_example_is_absent():
    text = "g (optional(float[2]) o) => (y) { y = OptionalGetElement(o) }"
    assert explain(text).verdict == "runs"
    assert 'the optional input "o" is present' in explain(text).assumptions
    assert explain(text, inputs={"o": None}).verdict == "cannot_run"


def test_host_work_and_its_copies():
    text = "g (float[n] x) => (y) { e = Exp(x) u = Unique(e) y = Neg(u) }"
    report = explain(text)
    assert report.runs
    assert "on the host" in report.summary
    assert by_type(report)["Unique"].placement == "host"
    assert {copy.to for copy in report.copies} == {"host", "device"}
    assert explain(text, "cpu").copies == []
    strict = explain(text, strict=True)
    assert [strict.nodes[each.node].op_type for each in strict.refusals] == ["Unique"]


def test_values_and_ranks_that_only_examples_give():
    text = "g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    assert explain(text).assumptions == ['input "axes" holds [0]']
    assert explain(text, inputs={"axes": i64([1])}).outputs[0].type == "float32[2]"
    unranked = build([helper.make_node("Neg", ["x"], ["y"])], [value("x", "f", None)], ["y"])
    assert tenon.explain(unranked.SerializeToString(), "cpu").verdict == "may_run"
    assert tenon.explain(unranked.SerializeToString(), "cpu", inputs={"x": normal(2)}).runs


def test_the_weights_need_not_be_there(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = build(nodes, [value("x", np.float32, ["n", 2**16])], ["y"])
    model.graph.initializer.append(external_tensor("w", np.float32, [2**16, 2**15], "absent.bin"))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    report = tenon.explain(path, "cuda")
    assert (report.runs, report.outputs[0].type) == (True, "float32[n, 32768]")
    assert "missing" in report.assumptions[0]
    with pytest.raises(tenon.FileError, match=r"absent\.bin"):
        tenon.InferenceSession(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "reference"}, "no plans"),
        ({"dims": {"columns": 3}}, 'no input has a dynamic axis named "columns"'),
        ({"dims": {"rows": -1}}, "whole number"),
        ({"dims": [3]}, "must map"),
        ({"inputs": {"x": normal(2, 5)}}, "has the shape"),
        ({"inputs": {"q": normal(2, 3)}}, 'no input "q"'),
        ({"precision": "fp8"}, "no precision"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        tenon.explain(linear().SerializeToString(), **options)


# ---- Its forms ----

HOSTILE = '</script><img src=x onerror=alert(1)><!-- "\\ \n\x1b[2J\u202e%s%n é'


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.scripts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] == "script" and data.strip():
            self.scripts.append(data)


def test_names_stay_text_in_every_form():
    nodes = [
        helper.make_node("Neg", [HOSTILE], ["n"], HOSTILE),
        helper.make_node(HOSTILE, ["n"], ["y"]),
    ]
    model = build(nodes, [value(HOSTILE, np.float32, [HOSTILE])], ["y"])
    report = tenon.explain(model.SerializeToString(), "cuda")
    assert (report.nodes[0].name, report.nodes[1].op_type) == (HOSTILE, HOSTILE)
    text = str(report)
    assert text.startswith("Cannot run on cuda: 1 refusal.\n")
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\\x0a\\x1b[2J" in text
    page, plain = Tags(report.to_html()), tenon.explain(linear().SerializeToString(), "cuda")
    assert page.tags == Tags(plain.to_html()).tags
    assert json.loads(page.scripts[0]) == json.loads(report.to_json())
    assert not re.search("innerHTML|src=|href=|url\\(", plain.to_html())


def test_a_name_that_is_not_utf8():
    model = linear()
    model.graph.node[0].name = "bro?en"
    report = tenon.explain(model.SerializeToString().replace(b"bro?en", b"bro\xffen"), "cpu")
    assert report.nodes[0].name == "bro\ufffden"
    assert '"bro\\xffen"' in str(report)
