"""Includes follow the layers, in the order of the table in docs/architecture.md."""

import re

from tests.zoo import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
LAYERS = re.findall(r"^\| `(include/tenon|src/\w+)`", PAGE, re.M)

# Pairs that the order alone would allow.
KEPT_APART = [
    ("src/passes", "src/onnx"),
    ("src/device", "src/onnx"),
    ("src/device/cpu", "src/device/gpu"),
    ("src/device/gpu", "src/device/cpu"),
]


def includes_of(*folders):
    """Each file with each of the project's files that it includes, relative to the root."""
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.[ch]")):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M):
            places = (folder / name for folder in (path.parent, ROOT / "src", ROOT / "include"))
            if found := next((place for place in places if place.is_file()), None):
                yield path.relative_to(ROOT), found.resolve().relative_to(ROOT)


def depth_of(path):
    return LAYERS.index("/".join(path.parts[:2]))


def test_every_folder_has_a_place():
    folders = [f"src/{path.name}" for path in (ROOT / "src").iterdir()]
    assert sorted(LAYERS) == sorted(["include/tenon", *folders])


def test_a_folder_includes_only_those_above_it():
    pairs = list(includes_of("include", "src"))
    assert len(pairs) > 500
    assert [(file, header) for file, header in pairs if depth_of(header) > depth_of(file)] == []


def test_passes_and_devices_know_nothing_of_onnx_or_of_other_devices():
    for folder, other in KEPT_APART:
        assert [pair for pair in includes_of(folder) if pair[1].is_relative_to(other)] == []


def test_the_library_reaches_a_back_end_only_through_the_device_interface():
    # The provider shares CUDA's streams and memory with ONNX Runtime.
    allowed = {"src/ort": "src/device/gpu"}
    for file, header in includes_of("src"):
        back_end = "/".join(header.parts[:3])
        if header.is_relative_to("src/device") and (ROOT / back_end).is_dir():
            folder = "/".join(file.parts[:2])
            assert file.is_relative_to(back_end) or allowed.get(folder) == back_end, (file, header)


def test_clients_use_the_public_api():
    # The command links statically, and may share the helpers of src/base.
    for folder, allowed in {"src/cli": ["src/base"], "python": [], "examples": []}.items():
        for file, header in includes_of(folder):
            assert any(map(header.is_relative_to, [folder, "include", *allowed])), (file, header)
