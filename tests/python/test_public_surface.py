"""What a release made public stays, and the libraries export nothing else.

test_trainer_checkpoints.py opens the checkpoints that releases wrote.
"""

import re
import sys
from pathlib import Path

import pytest

import tenon.ort
from public_surface import breaks, defined_symbols, output_of, parse_surface
from test_command import COMMAND
from tests.zoo import ROOT

pytestmark = pytest.mark.slow

RELEASES = sorted((ROOT / "tests" / "released").glob("*.txt"))


@pytest.fixture(scope="module")
def build():
    return Path(COMMAND).parent


def test_nothing_that_was_released_has_changed(build):
    assert RELEASES
    # It imports PyTorch, which would disturb this process.
    listing = output_of(sys.executable, ROOT / "tests/python/public_surface.py", ROOT, build)
    current = parse_surface(listing)
    for release in RELEASES:
        assert list(breaks(parse_surface(release.read_text()), current)) == [], release.name


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"c tenon_new": ["void (void)", "exported"]}, 0),
        ({"python tenon.Trainer(new)": ["by name", "optional", "default None"]}, 0),
        ({"python tenon.new": ["function"], "python tenon.new(x)": ["by name"]}, 0),
        ({"python tenon.Trainer.step(feed)": ["by name", "place 0", "optional"]}, 0),
        ({"python tenon.Trainer(new)": ["by name"]}, 1),
        ({"python tenon.Trainer.step(feed)": ["by name", "place 1"]}, 1),
        ({"c tenon_tensor.rank": ["int32_t", "16"]}, 1),
        ({"command tenon run --save": None}, 1),
    ],
)
def test_additions_pass_and_breaks_do_not(changes, count):
    released = parse_surface(RELEASES[0].read_text())
    current = {name: traits for name, traits in (released | changes).items() if traits}
    assert len(list(breaks(released, current))) == count


def test_the_shared_library_exports_what_the_headers_declare(build):
    headers = "".join(path.read_text() for path in ROOT.glob("include/tenon/*.h"))
    declared = set(re.findall(r"^TENON_API [\w *]+?(tenon_\w+)\(", headers, re.M))
    assert defined_symbols(build / "libtenon.so") == declared


def test_the_shared_library_needs_only_the_c_library(build):
    listing = output_of("readelf", "--dynamic", build / "libtenon.so")
    needed = re.findall(r"Shared library: \[(\w+)", listing)
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libpthread", "libdl", "ld"}


def test_the_static_library_keeps_to_its_prefixes(build):
    symbols = defined_symbols(build / "libtenon.a", "--extern-only")
    assert "tenon_run" in symbols
    assert [name for name in symbols if not name.startswith(("tenon_", "tn_"))] == []


def test_the_plugins_export_only_their_entry_points():
    assert defined_symbols(tenon._core.__file__) == {"PyInit__core"}
    provider = defined_symbols(tenon.ort.get_library_path())
    assert provider == {"CreateEpFactories", "ReleaseEpFactory"}
