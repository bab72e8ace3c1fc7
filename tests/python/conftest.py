"""Lets one suite test every device, thinned where that is slow: `--device cuda --sample 8`."""

import itertools
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='"cpu", "cuda" or "reference"')
    parser.addoption("--sample", type=int, default=1, help="run one test or case in this many")


def sampled(items, stride):
    """Every file keeps a test, and so does every function with `stride` cases or more."""
    for path, tests in itertools.groupby(items, lambda item: item.path):
        tests = list(tests)
        first = zlib.crc32(path.name.encode()) % min(stride, len(tests))
        for place, item in enumerate(tests):
            if place % stride == first or item.get_closest_marker("unsampled"):
                yield item


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    on_gpu = config.getoption("--device").startswith("cuda")
    for item in items:
        if on_gpu and item.get_closest_marker("slow_on_gpu"):
            item.add_marker(pytest.mark.slow)
    yield
    items[:] = sampled(items, config.getoption("--sample"))


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def gpu(device):
    if not device.startswith("cuda"):
        pytest.skip("needs --device cuda")
    return device


@pytest.fixture(scope="session")
def sample(request):
    """For a test that loops over cases of its own. Mark it `unsampled`."""
    return request.config.getoption("--sample")
