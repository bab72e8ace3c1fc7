"""The exceptions, one for each status of the C API."""


class Error(Exception):
    """Any failure in Tenon. The message names the node or input, the cause and the remedy."""


class InvalidArgumentError(Error, ValueError):
    """A bad option, or inputs that the model cannot take."""


class InvalidModelError(Error):
    """A damaged file, or a graph that contradicts itself."""


class UnsupportedError(Error):
    """Valid ONNX that Tenon cannot run."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device has no memory left."""


class FileError(Error, OSError):
    """A model or its weights file is missing or unreadable."""


class DeviceError(Error):
    """The device is missing, or its driver failed."""


class CancelledError(Error):
    """RunOptions.terminate ended the run."""


_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: InvalidModelError,
    3: UnsupportedError,
    4: OutOfMemoryError,
    5: FileError,
    6: DeviceError,
    8: CancelledError,
}

# Tracebacks and pickles then use the public names.
for _error in (Error, *_BY_STATUS.values()):
    _error.__module__ = "tenon"


def for_status(status: int) -> type[Error]:
    """The exception for a tenon_status."""
    return _BY_STATUS.get(status, Error)
