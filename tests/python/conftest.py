"""Lets one suite test every device: `pytest --device cuda`."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='"cpu", "cuda" or "reference"')


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
