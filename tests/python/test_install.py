"""Tenon as a user installs it, with pip and with CMake, and used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tenon
from test_command import COMMAND
from test_cuda import write_driver, write_library
from tests import zoo
from tests.zoo.data_sets import read_tensors

pytestmark = pytest.mark.slow

EXAMPLE = zoo.ROOT / "examples" / "llama_loss"
HIDDEN = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "TENON_COMMAND", "LD_LIBRARY_PATH")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in HIDDEN}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


# ---- pip ----

SCRIPT = """
import json, sys, numpy, onnxruntime, tenon
from importlib.metadata import version
from importlib.resources import files

assert tenon.__file__.startswith(sys.prefix)
assert tenon.__version__ == version("tenon-rt")
assert files("tenon").joinpath("py.typed").is_file()
assert files("tenon").joinpath("_core.pyi").is_file()
model, feed = sys.argv[1], {name: numpy.array(x) for name, x in json.loads(sys.argv[2]).items()}
print(tenon.InferenceSession(model, device="cpu").run(["loss"], feed)[0])

assert tenon.ort.get_library_path().startswith(sys.prefix)
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
tenon.ort.add_provider(options, device="cpu")
print(onnxruntime.InferenceSession(model, options).run(["loss"], feed)[0])
"""

TYPED_SCRIPT = """
import tenon
reveal_type(tenon.InferenceSession("model.onnx").variant_count)
"""


def commit_working_tree(folder):
    """A repository of the files that `git add --all` would commit here, and its address."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in run("git", *listing, cwd=zoo.ROOT).split("\0"):
        if (zoo.ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(zoo.ROOT / name, folder / name)
    settings = [
        "-c",
        "init.defaultBranch=main",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.org",
    ]
    for words in (
        ["init", "--quiet"],
        ["add", "--all"],
        ["commit", "--no-gpg-sign", "--message=Test"],
    ):
        run("git", *settings, *words, cwd=folder)
    return f"git+{folder.as_uri()}"


def install_in_new_environment(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    return folder / "venv"


def check_the_package_and_the_commands(environment):
    programs, folder = environment / "bin", environment.parent
    data = EXAMPLE / "test_data_set_0"
    feed = json.dumps({name: x.tolist() for name, x in read_tensors(data, "input").items()})
    losses = run(programs / "python", "-c", SCRIPT, EXAMPLE / "model.onnx", feed, cwd=folder)
    expected = float(read_tensors(data, "output")["loss"])
    assert list(map(float, losses.split())) == pytest.approx([expected] * 2, rel=1e-5)
    assert "MODEL PROMPT" in run(programs / "tenon-generate", "--help", cwd=folder)
    run(programs / "tenon", "verify", EXAMPLE, "--device", "cpu", cwd=folder)


def check_nvidia_wheels_are_found(environment):
    """With stand-ins for NVIDIA's libraries where the extra `cuda12` puts them."""
    programs, folder = environment / "bin", environment.parent
    (packages,) = environment.glob("lib/python3*/site-packages")
    write_driver(folder)
    nvrtc, cublas = (packages / "nvidia" / wheel / "lib" for wheel in ("cuda_nvrtc", "cublas"))
    nvrtc.mkdir(parents=True)
    cublas.mkdir(parents=True)
    targets = {"nvrtcGetNumSupportedArchs": "*out = 1;", "nvrtcGetSupportedArchs": "*out = 80;"}
    write_library(nvrtc / "libnvrtc.so.12", "nvrtc", **targets)
    write_library(cublas / "libcublasLt.so.12", "cublas")
    ask = "import tenon; print(tenon.get_device())"
    assert run(programs / "python", "-c", ask, cwd=folder, LD_LIBRARY_PATH=folder) == "GPU\n"
    run(programs / "tenon", "devices", "--device", "cuda", cwd=folder, LD_LIBRARY_PATH=folder)


def test_a_wheel_builds_with_clang_and_works_in_a_clean_environment(tmp_path):
    """It is not optimised, which makes its build several times quicker."""
    address = commit_working_tree(tmp_path / "source")
    settings = {"CMAKE_ARGS": "-DTENON_WERROR=ON", "SKBUILD_CMAKE_BUILD_TYPE": "Unoptimised"}
    settings |= {"CC": "clang"} if shutil.which("clang") else {}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", address, cwd=tmp_path, **settings)
    shutil.rmtree(tmp_path / "source")
    (wheel,) = tmp_path.glob(f"tenon_rt-{tenon.__version__}-cp311-abi3-*.whl")

    environment = install_in_new_environment(tmp_path, f"{wheel}[ort]")
    check_the_package_and_the_commands(environment)
    check_nvidia_wheels_are_found(environment)


@pytest.mark.extra
def test_pip_installs_from_git_with_nvidias_libraries(tmp_path):
    address = commit_working_tree(tmp_path / "source")
    # Older versions of pip refuse a named requirement whose address has no host.
    address = address.replace("file:///", "file://localhost/")
    environment = install_in_new_environment(tmp_path, f"tenon-rt[cuda,ort] @ {address}")
    check_the_package_and_the_commands(environment)
    for name in ("libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9"):
        assert list(environment.glob(f"lib/python3*/site-packages/nvidia/*/lib/{name}"))
    mypy = [sys.executable, "-m", "mypy", f"--python-executable={environment}/bin/python"]
    assert "int" in run(*mypy, "--strict", "-c", TYPED_SCRIPT, cwd=tmp_path).splitlines()[0]


# ---- CMake ----

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(client C)
find_package(tenon {version} REQUIRED)
foreach(library tenon tenon_static)
  add_executable(with_${{library}} "{source}")
  target_link_libraries(with_${{library}} PRIVATE tenon::${{library}} m)
endforeach()
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The build under test, installed and then moved."""
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--install", Path(COMMAND).parent, "--prefix", folder / "first", cwd=folder)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libtenon.a")).parent


def test_the_library_is_versioned_and_comes_with_its_clients(prefix, libraries):
    major = tenon.__version__.partition(".")[0]
    for name in ("libtenon.so", f"libtenon.so.{major}"):
        assert (libraries / name).resolve().name == f"libtenon.so.{tenon.__version__}"
    assert (libraries / "libonnxruntime_providers_tenon.so").is_file()
    assert run(prefix / "bin" / "tenon", "--version", cwd=prefix) == f"tenon {tenon.__version__}\n"


def test_a_cmake_project_finds_the_package(prefix, tmp_path):
    def configure(version):
        text = PROJECT.format(version=version, source=EXAMPLE.with_suffix(".c"))
        (tmp_path / "CMakeLists.txt").write_text(text)
        run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)

    configure("0.1")
    run("cmake", "--build", "build", cwd=tmp_path)
    for program in ("with_tenon", "with_tenon_static"):
        assert "Tenon's loss" in run(tmp_path / "build" / program, cwd=EXAMPLE)
    with pytest.raises(subprocess.CalledProcessError):
        configure("99")


@pytest.mark.parametrize("static", [False, True])
def test_pkg_config_gives_the_flags(libraries, tmp_path, static):
    def ask(*flags):
        path = libraries / "pkgconfig"
        return run("pkg-config", *flags, "tenon", cwd=tmp_path, PKG_CONFIG_PATH=path).split()

    assert ask("--modversion") == [tenon.__version__]
    flags = ask("--cflags", "--libs", *["--static"] * static)
    if static:
        flags[flags.index("-ltenon")] = "-l:libtenon.a"
    else:
        flags.append(f"-Wl,-rpath,{ask('--variable=libdir')[0]}")
    run("cc", EXAMPLE.with_suffix(".c"), *flags, cwd=tmp_path)
    assert "Tenon's loss" in run(tmp_path / "a.out", cwd=EXAMPLE)


@pytest.mark.parametrize("language", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")])
def test_each_header_stands_alone(prefix, language):
    headers = sorted(prefix.glob("include/tenon/*.h"))
    assert len(headers) == len(list(zoo.ROOT.glob("include/tenon/*.h")))
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    run(*language, *strict, "-Iinclude", *headers, cwd=prefix)
