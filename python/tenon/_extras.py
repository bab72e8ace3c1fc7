"""The packages that only some features need, imported when first used."""

import importlib
from typing import Any

from tenon._errors import Error


def require(module: str, extra: str) -> Any:
    """Imports `module`, which the named extra of the distribution installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Error(
            f"this needs the package {package} ({error}); pip install 'tenon-rt[{extra}]'"
        ) from error
