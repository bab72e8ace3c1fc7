"""Files as people have them: every form that NumPy writes, and the wrong kinds of file."""

import bz2
import gzip
import io
import itertools
import lzma
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tenon as library
from small_models import BIAS, WEIGHT, echo, linear, value
from test_command import X, Y, echoed, load_saved, report, tenon
from trainer_checks import batch, network

NUMBERS = np.arange(24).reshape(2, 3, 4) * 5 % 11
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
WEB_PAGE = b"\n<!DOCTYPE html>\n<html><title>404</title>" + b"<p>Not found</p>" * 20


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def zip_bytes(files, *settings, **options):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", *settings, **options) as archive:
        archive.comment = b"A comment follows the directory."
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def assert_arrive(arrays, *words):
    native = {name: x.astype(x.dtype.newbyteorder("=")) for name, x in arrays.items()}
    got = echoed([value(name, x.dtype, x.shape) for name, x in native.items()], *words)
    for name, want in native.items():
        assert_array_equal(got[name], want, strict=True, err_msg=name)


def result_of(*words):
    (output,) = report("run", *words, "--output", "y", "--save", "out")["outputs"]
    return load_saved(output["file"])


def refusal(*words):
    return tenon("run", *words, status=2).stderr


# ---- NumPy's files ----


@pytest.mark.parametrize("version", [1, 2, 3])
def test_npy_in_every_type_order_and_byte_order(version):
    forms = itertools.product("<>", TYPES, "CF")
    arrays = {
        f"x{i}": NUMBERS.astype(end + kind, order) for i, (end, kind, order) in enumerate(forms)
    }
    arrays |= {"scalar": np.array(1.5, ">f4"), "empty": np.ones((0, 3), order="F")}
    for name, array in arrays.items():
        Path(f"{name}.npy").write_bytes(npy_bytes(array, (version, 0)))
    assert_arrive(arrays, *(f"{name}={name}.npy" for name in arrays))


def test_strings_in_every_order_and_byte_order():
    words = np.array([["", "naïve", "two words"], ["木", "🪵", "x"]])
    forms = {"a": words, "b": words.astype(">U9", "F"), "c": np.char.encode(words).copy("F")}
    np.savez("words.npz", **forms)
    for got in echoed([value(name, object, [2, 3]) for name in forms], "words.npz").values():
        assert got.tolist() == words.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_feeds_inputs_by_name(save):
    arrays = {"a": NUMBERS.astype(">f4", "F"), "né": np.array(7), "none": np.zeros(0, bool)}
    save("inputs.npz", **arrays)
    onnx.save(
        echo(*(value(name, x.dtype.newbyteorder("="), x.shape) for name, x in arrays.items())), "m"
    )
    outputs = report("run", "m", "inputs.npz", "--save", "out")["outputs"]
    for output, want in zip(outputs, arrays.values(), strict=True):
        assert_array_equal(load_saved(output["file"]), want)


@pytest.mark.parametrize("level", [0, 1, 9])
def test_npz_with_every_kind_of_deflate_block(level):
    """Noise is stored, little is put in the fixed code, and rare bytes get the longest codes."""
    random = np.random.default_rng(level)
    noise = random.integers(0, 256, 70_000, np.uint8)
    lengths = [np.r_[noise[n : 2 * n], noise[n : 2 * n]] for n in range(300)]
    arrays = {
        "noise": noise,
        "little": np.uint8([1]),
        "rare": random.geometric(0.4, 200_000).astype(np.uint8),
        "runs": np.zeros(300_000, np.uint8),
        "lengths": np.concatenate(lengths),
        "distances": np.concatenate([np.tile(noise[-int(1.5**n) :], 3) for n in range(26)]),
    }
    files = {f"{name}.npy": npy_bytes(x) for name, x in arrays.items()}
    Path("a.npz").write_bytes(zip_bytes(files, zipfile.ZIP_DEFLATED, compresslevel=level))
    assert_arrive(arrays, "a.npz")


def test_npz_in_the_form_for_over_4_gb(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez_compressed("wide.npz", bias=0 * BIAS, x=X)
    assert b"PK\6\6" in Path("wide.npz").read_bytes()
    assert_array_equal(result_of("model.onnx", "wide.npz"), X @ WEIGHT)


def test_choosing_an_array_of_an_npz():
    np.savez("one.npz", X)
    np.savez("many.npz", y=Y, x=X, twice=2 * X)
    for word in ("one.npz", "x=one.npz", "x=one.npz:arr_0", "x=many.npz", "many.npz"):
        assert_array_equal(result_of("model.onnx", word), Y)
    assert_array_equal(result_of("model.onnx", "x=many.npz:twice"), 2 * X @ WEIGHT + BIAS)
    assert 'not using "y", "twice"' in tenon("run", "model.onnx", "many.npz").stderr
    assert "Runs on cpu" in tenon("explain", "model.onnx", "many.npz", "--device=cpu").stdout
    assert 'no array "bias"; it holds "y", "x", "twice"' in refusal("model.onnx", "bias=many.npz")
    assert 'no array "z"; it holds "arr_0"' in refusal("model.onnx", "x=one.npz:z")
    assert "twice" in refusal("model.onnx", "many.npz", "x=one.npz")
    np.savez("nameless.npz", X, BIAS)
    assert "NAME=FILE:ARRAY" in refusal("model.onnx", "nameless.npz")


def test_training_takes_npz_as_it_takes_npy():
    data = batch(0, 20)
    onnx.save(network(), "network.onnx")
    np.save("x.npy", data["x"])
    np.save("labels.npy", data["labels"])
    np.savez_compressed("data.npz", **data, x_test=data["x"], y_test=data["labels"])
    exports = set()
    for words in ("x=x.npy labels=labels.npy", "data.npz", "x=data.npz labels=data.npz:y_test"):
        flags = ["--criterion=cross_entropy", "--device=cpu", "--export=trained.onnx"]
        evaluation = [f"--evaluate={word}" for word in words.split()]
        tenon("train", "network.onnx", *words.split(), *flags, *evaluation)
        exports.add(Path("trained.onnx").read_bytes())
    assert len(exports) == 1


def test_python_takes_what_numpy_loads():
    np.savez("inputs.npz", x=X.astype(">f4", "F"))
    with np.load("inputs.npz") as feed:
        assert_array_equal(library.InferenceSession("model.onnx", "cpu").run(["y"], feed)[0], Y)


STORED = zip_bytes({"x.npy": npy_bytes(X)})


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (STORED[:-60], "the .npz file is cut off"),
        (STORED.replace(X.tobytes(), (-X).tobytes()), 'array "x": the .npz file does not match'),
        (zip_bytes({"x.npy": npy_bytes(X)}, zipfile.ZIP_BZIP2), "other than deflate"),
        (
            zip_bytes({"x.npy": npy_bytes(np.array([None]))}),
            'array "x": the .npy file holds the type',
        ),
        (zip_bytes({"notes.txt": "", "__MACOSX/._x.npy": ""}), "holds no array"),
        (zip_bytes({}), "holds no array"),
        (zip_bytes({"archive/data.pkl": ""}), "but a PyTorch checkpoint; make an array of it"),
        (npy_bytes(X)[:-1], "the .npy file is cut off"),
        (npy_bytes(np.array([b"a\0b"])), "a string with a zero in it"),
        (LFS_POINTER, "a Git LFS pointer; run `git lfs pull`"),
        (gzip.compress(npy_bytes(X)), "a gzip archive; unpack it"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_input_file_is_named(content, phrase):
    Path("input").write_bytes(content)
    assert phrase in refusal("model.onnx", "x=input")


# ---- Paths ----


def test_paths_with_spaces_and_accents():
    folder = Path("mes modèles [木] 100%s")
    folder.mkdir()
    model, inputs = folder / "modèle 1.onnx", folder / "entrée=1.npz"
    onnx.save(linear(), model, save_as_external_data=True, size_threshold=0, location="poids é")
    np.savez(inputs, x=X)
    for word in (str(inputs), f"x={inputs}", f"x={inputs}:x"):
        assert_array_equal(result_of(model, word), Y)
    tenon("run", model, inputs, "--save", folder / "réponses finales")
    assert_array_equal(np.load(folder / "réponses finales/y.npy"), Y)
    saved = folder / "reprise à 1.onnx"
    tenon("train", model, inputs, "--loss=y", "--lr=0", "--checkpoint", saved, "--external-data")
    assert_array_equal(result_of(saved, inputs), Y)


# ---- The wrong file ----


def tar_bytes():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return file.getvalue()


MODEL = linear().SerializeToString()
NOT_MODELS = {
    "is empty": b"",
    "cut off": MODEL[:-20],
    "a Git LFS pointer": LFS_POINTER,
    "git lfs pull": b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"),
    "an HTML or XML page": WEB_PAGE,
    "JSON text": b'{"error": "Repository not found"}',
    "plain text": b"Entry not found",
    "zeros": bytes(4096),
    "PowerShell": MODEL.decode("latin-1").encode("utf-16"),
    "a PyTorch checkpoint;": zip_bytes({"model/data.pkl": pickle.dumps({}), "model/version": "3"}),
    "a Python pickle": pickle.dumps({}, 2),
    "a safetensors file": (2).to_bytes(8, "little") + b"{}",
    "a GGUF file": b"GGUF\3" + bytes(19),
    "an .ort file": b"\x14\0\0\0ORTM" + bytes(12),
    "a NumPy array": npy_bytes(X),
    "a NumPy .npz file": STORED,
    "a zip archive; unpack": zip_bytes({"model.onnx": MODEL}),
    "a gzip archive": gzip.compress(MODEL),
    "a bzip2 archive": bz2.compress(MODEL),
    "an xz archive": lzma.compress(MODEL),
    "a tar archive": tar_bytes(),
}


@pytest.mark.parametrize("phrase", NOT_MODELS)
def test_a_file_in_a_models_place_is_named(phrase):
    Path("model.onnx").write_bytes(NOT_MODELS[phrase])
    assert phrase in refusal("model.onnx")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [(None, "missing"), (b"Entry not found", "cut off"), (LFS_POINTER, "LFS"), (WEB_PAGE, "HTML")],
    ids=["missing", "short", "pointer", "page"],
)
def test_a_file_in_the_weights_place_is_named(content, phrase):
    """The last two are long enough to pass for these weights."""
    onnx.save(linear(), "split.onnx", save_as_external_data=True, size_threshold=0, location="data")
    Path("data").unlink()
    if content:
        Path("data").write_bytes(content)
    assert phrase in refusal("split.onnx")
