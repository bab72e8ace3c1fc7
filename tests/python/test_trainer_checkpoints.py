"""Checkpoints and exports: going on bit for bit, other runtimes, and faults. The command's
tests have the kills."""

import itertools
import os
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper

import tenon
from small_models import build, value
from trainer_checks import (
    COUNT,
    COUNTING_FEED,
    LAYERS,
    assert_same_bits,
    batch,
    counting_trainer,
    network,
    open_trainer,
    steps_in_whole_checkpoint,
    weights_of,
)

OWN = "tenon.training/"
FORMAT_1 = Path(__file__).parents[1] / "checkpoints" / "format-1.onnx"

# What tests/checkpoints/format-1.onnx was made with, before 5 steps over batch(0) to batch(4).
EVERYTHING = {
    "optimizer": tenon.AdamW(lr=0.03, betas=(0.8, 0.95), eps=1e-6, weight_decay=0.2),
    "no_decay": ["*.bias", "norm.*"],
    "freeze": "first.bias",
    "schedule": "cosine",
    "warmup_steps": 1,
    "total_steps": 9,
    "clip_norm": 0.5,
    "accumulate": 2,
    "seed": 11,
}
RUNS = {
    "everything": (np.float32, EVERYTHING),
    "sgd": (np.float32, {"optimizer": tenon.SGD(lr=0.1, momentum=0.9, dampening=0.3)}),
    "fp16": (np.float32, {"precision": "fp16", "loss_scale": 2**19, "loss_scale_steps": 2}),
    "bfloat16": (ml_dtypes.bfloat16, {"accumulate": 3}),
    "float64": (np.float64, {}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.onnx"


def trained(device, steps=3, dtype=np.float32, hidden=64, **options):
    """By default it is wide enough that some tensors go in a data file."""
    trainer = open_trainer(
        device, network(dtype, dropout=True, norm=True, hidden=hidden), **options
    )
    for step in range(steps):
        trainer.step(batch(step, dtype=dtype))
    return trainer


def open_in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options)


# ---- Going on ----


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_resumes_after_every_batch_has_the_same_bits(path, name):
    dtype, options = RUNS[name]
    whole, resumed = (trained("cpu", 0, dtype, **options) for _ in range(2))
    for step in range(8):
        resumed.save(path, external_data=step % 3 == 1)
        resumed = tenon.Trainer(path, device="cpu")
        assert resumed.step(batch(step, dtype=dtype)) == whole.step(batch(step, dtype=dtype))
        assert resumed.progress[:5] == whole.progress[:5]
        assert resumed.progress.loss_scale == whole.progress.loss_scale
    assert resumed.weights == whole.weights
    assert_same_bits(weights_of(resumed), weights_of(whole))
    assert len(os.listdir(path.parent)) == 2, "only the last data file is kept"


def test_a_run_resumes_within_a_step_on_any_device(device, path):
    whole = trained(device, hidden=7, **EVERYTHING)
    whole.save(path)
    resumed = tenon.Trainer(path, device=device)
    for step in range(3, 6):
        assert resumed.step(batch(step)) == whole.step(batch(step))
    assert_same_bits(weights_of(resumed), weights_of(whole))


def test_only_the_options_that_are_given_replace_the_saved_ones(path):
    trained("cpu", 0, optimizer=tenon.AdamW(lr=0.5, weight_decay=0.3), clip_norm=0.1).save(path)
    resumed = tenon.Trainer(path, optimizer=tenon.AdamW(lr=0.02), device="cpu")
    fresh = trained("cpu", 0, optimizer=tenon.AdamW(lr=0.02, weight_decay=0.3), clip_norm=0.1)
    for trainer in (resumed, fresh):
        trainer.step(batch(0))
        trainer.step(batch(1))
    assert_same_bits(weights_of(resumed), weights_of(fresh))
    with pytest.raises(tenon.InvalidArgumentError, match="another optimizer"):
        tenon.Trainer(path, optimizer=tenon.SGD(), device="cpu")


def test_a_weight_that_comes_to_look_like_a_mask_is_still_trained(path):
    nodes = [onnx.helper.make_node("Sum", ["x", "mask", "drifting"], ["loss"])]
    weights = {"mask": np.float32([0, -1e9]), "drifting": np.float32([1, 2])}
    model = build(nodes, [value("x", np.float32, [2])], ["loss"], weights)
    trainer = tenon.Trainer(model.SerializeToString(), device="cpu", optimizer=tenon.SGD(lr=1e5))
    for step in (1, 2, 3):
        trainer.step({"x": [0, 0]})
        assert_allclose(trainer.read_weight("drifting"), weights["drifting"] - step * 5e4)
        assert_allclose(trainer.read_weight("mask"), weights["mask"])
        trainer.save(path)
        trainer = tenon.Trainer(path, device="cpu")


def test_notes_last_through_checkpoints_but_not_exports(path):
    trainer = trained("cpu")
    trainer.notes |= {"shard/row": "17", "größe": ""}
    for _ in range(2):
        trainer.save(path)
        trainer = tenon.Trainer(path, device="cpu")
        assert trainer.notes == {"shard/row": "17", "größe": ""}
    trainer.export(path)
    assert not tenon.Trainer(path, device="cpu").notes


def test_a_checkpoint_of_format_1_goes_on(device):
    """Every release must open this file, so it is never written again."""
    old = tenon.Trainer(FORMAT_1, device=device)
    assert old.progress[:5] == (5, 2, 0, 1, 2)
    assert old.notes == {"batch_size": "8"}
    new = trained(device, 5, hidden=7, **EVERYTHING)
    for step in range(5, 12):
        assert old.step(batch(step)) == pytest.approx(new.step(batch(step)), rel=1e-4)
    for name, weight in weights_of(new).items():
        assert_allclose(old.read_weight(name), weight, atol=1e-4, err_msg=name)


# ---- Other programs ----


@pytest.mark.parametrize("external", [False, True])
def test_a_checkpoint_is_an_onnx_model_with_the_documented_state(path, external):
    trainer = trained("cpu", accumulate=2)
    trainer.save(path, external_data=external)
    assert len(os.listdir(path.parent)) == 1 + external
    onnx.checker.check_model(path, full_check=True)
    assert open_in_onnxruntime(path).run(None, {"x": batch(0)["x"]})[0].shape == (8, 3)

    model = onnx.load(path)
    tensors = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    assert_same_bits({n: tensors[n] for n in tensors if OWN not in n}, weights_of(trainer))
    roles, names = (
        ("gradient", "first_moment", "second_moment"),
        [*LAYERS, "norm.weight", "norm.bias"],
    )
    assert {n for n in tensors if OWN in n} == {f"{OWN}{r}/{n}" for r in roles for n in names}
    metadata = {entry.key.removeprefix(OWN): entry.value for entry in model.metadata_props}
    counts = {"format": "1", "batches": "3", "steps": "1", "pending_batches": "1", "tensors": "18"}
    assert metadata.items() >= counts.items()


@pytest.mark.parametrize("external", [False, True])
def test_an_export_runs_in_onnxruntime_as_it_evaluates(device, path, external):
    trainer, feed = trained("cpu"), {"x": batch(9)["x"]}
    trainer.save(path)
    tenon.Trainer(path, device=device).export(path, external_data=external)
    assert len(os.listdir(path.parent)) == 1 + external
    onnx.checker.check_model(path, full_check=True)
    assert OWN.encode() not in path.read_bytes()
    (want,) = trainer.run(None, feed)
    assert_allclose(open_in_onnxruntime(path).run(None, feed)[0], want, atol=1e-5)
    assert_allclose(tenon.InferenceSession(path, device=device).run(None, feed)[0], want, atol=1e-5)


# ---- Damage ----


def set_metadata(model, key, text):
    (entry,) = [each for each in model.metadata_props if each.key == OWN + key]
    if text is None:
        model.metadata_props.remove(entry)
    else:
        entry.value = text


def shorten_a_moment(model):
    moment = model.graph.initializer[-1]
    moment.CopyFrom(numpy_helper.from_array(np.zeros(2, np.float32), moment.name))


@pytest.mark.parametrize(
    ("damage", "error", "phrase"),
    [
        (lambda m: set_metadata(m, "format", "2"), tenon.UnsupportedError, "format 2.*upgrade"),
        (lambda m: set_metadata(m, "steps", "-3"), tenon.InvalidModelError, "steps.*damaged"),
        (lambda m: set_metadata(m, "batches", None), tenon.InvalidModelError, "batches.*missing"),
        (lambda m: set_metadata(m, "skipped_steps", "9"), tenon.InvalidModelError, "more steps"),
        (lambda m: m.ClearField("metadata_props"), tenon.InvalidModelError, "format.*missing"),
        (lambda m: m.graph.initializer.pop(), tenon.InvalidModelError, "12 tensors.*now has 11"),
        (shorten_a_moment, tenon.InvalidModelError, "does not fit its weight"),
    ],
)
def test_a_checkpoint_that_was_changed_is_refused(path, damage, error, phrase):
    trained("cpu").save(path)
    model = onnx.load(path)
    damage(model)
    with pytest.raises(error, match=phrase):
        tenon.Trainer(model.SerializeToString(), device="cpu")


def test_counts_stop_at_the_most_that_a_checkpoint_holds(path):
    trained("cpu").save(path)
    model, most = onnx.load(path), 2**62 - 1
    for key, count in ("batches", most), ("steps", most), ("pending_batches", 2**31 - 2):
        set_metadata(model, key, str(count))
    trainer = tenon.Trainer(model.SerializeToString(), device="cpu")
    for act in lambda: trainer.accumulate(batch(9)), trainer.update:
        act()
        trainer.save(path)
        progress = tenon.Trainer(path, device="cpu").progress
        assert (progress.batches, progress.steps) == (most, most)


MOMENT = f"{OWN}first_moment/first.bias"


def add_node(model, op_type, inputs, output, **attributes):
    model.graph.node.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))


def return_a_moment_from_a_branch(model):
    branch = onnx.helper.make_graph([], "branch", [], [onnx.ValueInfoProto(name=MOMENT)])
    add_node(model, "Constant", [], "yes", value=numpy_helper.from_array(np.array(True)))
    add_node(model, "If", ["yes"], "spare", then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    "use",
    [
        lambda m: add_node(m, "Neg", [MOMENT], "spare"),
        lambda m: add_node(m, "Neg", ["first.bias"], f"{OWN}gradient/first.bias"),
        lambda m: m.graph.input.append(onnx.helper.make_tensor_value_info(MOMENT, 1, None)),
        lambda m: m.graph.output.add(name=MOMENT),
        return_a_moment_from_a_branch,
    ],
    ids=["read", "defined", "input", "output", "captured"],
)
def test_a_graph_may_not_use_the_names_of_training_state(path, use):
    trained("cpu").save(path)
    model = onnx.load(path)
    use(model)
    with pytest.raises(tenon.InvalidModelError, match="kept for a checkpoint"):
        tenon.Trainer(model.SerializeToString(), device="cpu", loss="y")


def test_the_state_of_a_frozen_weight_must_hold_floats_too(path):
    trained("cpu").save(path)
    model = onnx.load(path)
    name = f"{OWN}first_moment/first.bias"
    moment = next(each for each in model.graph.initializer if each.name == name)
    moment.CopyFrom(numpy_helper.from_array(np.ones(1, np.complex64), name))
    with pytest.raises(tenon.InvalidModelError, match="does not hold floats"):
        tenon.Trainer(model.SerializeToString(), device="cpu", freeze="first.bias")


def test_a_checkpoint_that_is_cut_short_anywhere_is_refused(path):
    trained("cpu", hidden=2, **EVERYTHING).save(path)
    content = path.read_bytes()
    for size in range(len(content)):
        with pytest.raises(tenon.InvalidModelError):
            tenon.Trainer(content[:size], device="cpu", criterion="cross_entropy")


def test_a_missing_or_short_data_file_is_named(path):
    counting_trainer().save(path, external_data=True)
    (data,) = path.parent.glob("*.data")
    os.truncate(data, data.stat().st_size - 1)
    with pytest.raises(tenon.Error, match=data.name):
        tenon.Trainer(path, device="cpu")
    data.unlink()
    with pytest.raises(tenon.FileError, match=data.name):
        tenon.Trainer(path, device="cpu")


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_leaves_the_last_checkpoint_and_the_trainer_whole(path, external):
    trainer = counting_trainer()
    trainer.save(path, external_data=external)
    files = {each.name: each.read_bytes() for each in path.parent.iterdir()}
    trainer.step(COUNTING_FEED)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room, now_external in itertools.product([0, 100, COUNT, COUNT * 4 + 100], [False, True]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(tenon.FileError, match=r"run\.onnx.*too large"):
                trainer.save(path, external_data=now_external)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == files
    assert steps_in_whole_checkpoint(path) == 1
    trainer.save(path)
    assert steps_in_whole_checkpoint(path) == 2


def test_packed_weights_in_external_data_keep_their_size(tmp_path):
    helper, kinds = onnx.helper, onnx.TensorProto
    codes = bytes(range(256)) * 8
    weights = [
        kinds(name="codes", data_type=kinds.INT4, dims=[64, 64], raw_data=codes),
        onnx.numpy_helper.from_array(np.array(0.1, np.float32), "scale"),
        onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "weight"),
    ]
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["frozen"]),
        helper.make_node("MatMul", ["frozen", "weight"], ["loss"]),
    ]
    loss = helper.make_tensor_value_info("loss", kinds.FLOAT, [64, 64])
    graph = helper.make_graph(nodes, "packed", [], [loss], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="model.data")

    tenon.Trainer(tmp_path / "model.onnx", device="cpu").save(tmp_path / "saved.onnx")
    saved = {each.name: each for each in onnx.load(tmp_path / "saved.onnx").graph.initializer}
    assert saved["codes"].raw_data == codes
    tenon.Trainer(tmp_path / "saved.onnx", device="cpu")


@pytest.mark.parametrize("as_constant", [False, True])
def test_a_sparse_weight_of_a_narrow_type_is_kept(tmp_path, as_constant):
    helper, kinds = onnx.helper, onnx.TensorProto
    (tmp_path / "values").write_bytes(bytes([0x38, 0x40]))  # 1 and 2
    values = kinds(
        name="codes", data_type=kinds.FLOAT8E4M3FN, dims=[2], data_location=kinds.EXTERNAL
    )
    values.external_data.add(key="location", value="values")
    sparse = helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array([0, 2])), [3])
    nodes = [helper.make_node("Constant", [], ["codes"], sparse_value=sparse)] * as_constant + [
        helper.make_node("Cast", ["codes"], ["frozen"], to=kinds.FLOAT),
        helper.make_node("MatMul", ["frozen", "weight"], ["loss"]),
    ]
    weights = [onnx.numpy_helper.from_array(np.float32([1, 10, 100]), "weight")]
    loss = helper.make_tensor_value_info("loss", kinds.FLOAT, [])
    graph = helper.make_graph(
        nodes, "sparse", [], [loss], weights, sparse_initializer=[sparse] * (not as_constant)
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    tenon.Trainer(tmp_path / "model.onnx", device="cpu").save(tmp_path / "saved.onnx")
    (tmp_path / "values").unlink()
    assert tenon.Trainer(tmp_path / "saved.onnx", device="cpu").step({}) == 201
