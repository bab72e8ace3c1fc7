"""Writes the fuzzers' seeds: python -m tests.fuzz.seeds FOLDER

They are ONNX's own operator cases as models and as checkpoints, and arrays in every form.
`tests.fuzz.harvest` adds the models of our own tests.
"""

import hashlib
import io
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
LARGEST_SEED = 8192
FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
TRAINER_OPTIONS = [
    {"weight_decay": "0.1", "no_decay": "b*"},
    {"schedule": "cosine", "warmup_steps": "2", "total_steps": "9", "clip_norm": "0.5"},
    {"precision": "fp16", "loss_scale": "1024", "loss_scale_steps": "2", "seed": "5"},
    {"accumulate": "2", "learning_rate": "0.01", "beta1": "0.8", "epsilon": "1e-6"},
    {"optimizer": "sgd", "momentum": "0.9", "nesterov": "true"},
]


def write(folder, target, content):
    if len(content) <= LARGEST_SEED:
        (folder / target).mkdir(parents=True, exist_ok=True)
        (folder / target / hashlib.sha1(content).hexdigest()).write_bytes(content)


def with_initializers(model, tensors, stay_inputs):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)
    copy.graph.initializer.extend(tensors)
    if not stay_inputs:
        names = {tensor.name for tensor in tensors}
        copy.graph.ClearField("input")
        copy.graph.input.extend(each for each in model.graph.input if each.name not in names)
    return copy


def as_checkpoint(model, examples, number):
    """Its examples become weights, and it is within a step, as docs/training.md lays that out."""
    checkpoint = with_initializers(model, examples, stay_inputs=False)
    options = {"loss": model.graph.output[0].name} | TRAINER_OPTIONS[number % len(TRAINER_OPTIONS)]
    moments = 1 if "momentum" in options else 2
    pending = int("accumulate" in options)
    roles = ["first_moment", "second_moment"][:moments] + ["gradient"] * pending
    state = [
        numpy_helper.from_array(
            np.ones(each.dims, np.float32), f"tenon.training/{role}/{each.name}"
        )
        for each in examples[:1]
        for role in roles
    ]
    checkpoint.graph.initializer.extend(state)
    metadata = {f"option/{i}/{key}": value for i, (key, value) in enumerate(options.items())}
    metadata |= {"format": 1, "batches": 4 + pending, "steps": 2, "skipped_steps": 0}
    metadata |= {"pending_batches": pending, "moments": moments, "tensors": len(state)}
    metadata |= {"loss_scale_exponent": 10 * ("loss_scale" in options), "steps_at_loss_scale": 0}
    helper.set_model_props(checkpoint, {f"tenon.training/{k}": str(v) for k, v in metadata.items()})
    return checkpoint


def write_case(folder, model, examples):
    """`examples` are named tensors for the model's inputs. The target makes up any others, so
    only those that may be indices, sizes or scales are kept: as constants, and as data to feed."""
    known = {each.name for each in model.graph.initializer}
    examples = [each for each in examples if each.name not in known]
    telling = [each for each in examples if each.data_type not in FLOATS or np.prod(each.dims) <= 8]
    for stay_inputs in (False, True):
        write(folder, "model", with_initializers(model, telling, stay_inputs).SerializeToString())
    output_type = model.graph.output[0].type.tensor_type.elem_type if model.graph.output else None
    if examples and examples[0].data_type in FLOATS and output_type in FLOATS | {0}:
        checkpoint = as_checkpoint(model, examples, model.ByteSize())
        write(folder, "checkpoint", checkpoint.SerializeToString())


def write_standard_cases(folder):
    for number, case in enumerate(sorted(CASES.iterdir())):
        if (case / "model.onnx").stat().st_size > LARGEST_SEED:
            continue
        model = onnx.ModelProto.FromString((case / "model.onnx").read_bytes())
        examples = []
        for i, info in enumerate(model.graph.input):
            content = (case / f"test_data_set_0/input_{i}.pb").read_bytes()
            if info.type.HasField("tensor_type"):
                examples.append(TensorProto.FromString(content))
                examples[-1].name = info.name
            if number % 16 == 0 or not info.type.HasField("tensor_type"):
                write(folder, "tensor", content)
        write_case(folder, model, examples)


def write_arrays(folder):
    numbers = np.arange(24).reshape(2, 3, 4) % 5
    for number, dtype in enumerate(
        ["?", "i1", ">u2", "<f2", ">f4", "<i8", ">f8", "<U3", ">U2", "S4"]
    ):
        for array in (numbers.astype(dtype), numbers.astype(dtype).T, np.ones((), dtype)):
            file = io.BytesIO()
            np.lib.format.write_array(file, array, version=(1 + number % 3, 0))
            write(folder, "tensor", file.getvalue())
            for save in (np.savez, np.savez_compressed):
                file = io.BytesIO()
                save(file, x=array, noise=np.random.default_rng(0).geometric(0.1, 12 * number))
                write(folder, "tensor", file.getvalue())
        typed = helper.make_tensor("x", number + 1 if number != 7 else 11, [2], [1, 0])
        write(folder, "tensor", typed.SerializeToString())


def main(folder):
    shutil.rmtree(folder, ignore_errors=True)
    write_standard_cases(folder)
    write_arrays(folder)
    stored = Path(__file__).parents[1] / "checkpoints/format-1.onnx"
    shutil.copy(stored, folder / "checkpoint")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
