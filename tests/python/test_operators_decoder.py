"""ImageDecoder, on the forms and the damage that ONNX's own cases lack. Pillow is the oracle."""

import io

import numpy as np
import pytest
from PIL import Image

import tenon
from operator_checks import Node

pytestmark = [pytest.mark.slow_on_gpu, pytest.mark.filterwarnings("ignore:.*no GPU kernel")]

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 11, 3), np.uint8))
KINDS = ["BMP", "JPEG", "PNG", "TIFF", "WEBP", "PPM"]


def encoded(kind, mode="RGB"):
    file = io.BytesIO()
    PICTURE.convert(mode).save(file, kind)
    return file.getvalue()


def decoded(device, content, **attributes):
    return Node("ImageDecoder", np.frombuffer(content, np.uint8), **attributes).run(device)[0]


@pytest.mark.parametrize(
    "content",
    [
        *(encoded(kind) for kind in KINDS),
        *(encoded("PNG", mode) for mode in ["1", "L", "P", "RGBA"]),
        *(encoded("PPM", mode) for mode in ["1", "L"]),
        b"P1 # two rows\n3 2\n010\n1 1 0\n",
        b"P2\n2 1\n15\n3 15\n",
        b"P3 1 2 255 1 2 3\n40 50 60 ",
        b"P6 1 1 1000\n\x00\x00\x01\x90\x03\xe8",
    ],
    ids=lambda content: f"{content[:2].hex()}-{len(content)}",
)
def test_matches_pillow(device, content):
    want = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_array_equal(decoded(device, content), want)
    gray = decoded(device, content, pixel_format="Grayscale")
    np.testing.assert_array_equal(gray, np.array(want.convert("L"))[..., None])


def test_what_cannot_be_decoded_is_empty_and_silent(device, capfd):
    damaged = [b"", b"no image at all", b"P6 99999999 99999999 255 x", b"P2 1 1 3 4 "]
    for content in damaged + [encoded(kind)[:24] for kind in KINDS]:
        assert decoded(device, content).shape == (0, 0, 3)
    assert capfd.readouterr() == ("", "")


def test_jpeg_2000_is_refused(device):
    with pytest.raises(tenon.UnsupportedError, match=r"ImageDecoder.*JPEG 2000"):
        decoded(device, encoded("JPEG2000"))
