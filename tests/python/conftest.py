"""Lets one suite test every device: `pytest --device cuda`."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='"cpu", "cuda" or "reference"')


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--device").startswith("cuda") and item.get_closest_marker(
            "slow_on_gpu"
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
