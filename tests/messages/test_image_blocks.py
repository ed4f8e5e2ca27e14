import io
import struct
import zlib

import pytest
from PIL import Image

from langchain_hivemem.messages.image_blocks import inline_bytes, is_image, scale_down
from tests.history.samples import picture, spellings


def encode(image, kind, **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


@pytest.mark.parametrize("spelling", spellings(b""))
def test_bytes_are_read_from_every_block_format(spelling):
    block = spellings(picture())[spelling]

    assert is_image(block)
    assert inline_bytes(block) == picture()


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "url": "https://example.com/a.png"},
        {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "input_image", "file_id": "file_1", "image_url": None},
    ],
)
def test_an_image_by_reference_has_no_bytes(block):
    assert is_image(block)
    assert inline_bytes(block) is None


@pytest.mark.parametrize("block", ["image", {}, {"type": "file", "mime_type": "application/pdf"}])
def test_other_blocks_are_not_images(block):
    assert not is_image(block)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_small_image_is_unchanged_and_a_large_one_keeps_its_aspect_ratio(kind):
    data = picture(300, 200, kind)
    same, scaled = scale_down(data, 300), scale_down(data, 30)

    assert (same.data, same.media_type) == (data, f"image/{kind.lower()}")
    assert Image.open(io.BytesIO(scaled.data)).size == (scaled.width, scaled.height) == (30, 20)
    assert scale_down(data[: len(data) // 2], 300) is None


@pytest.mark.parametrize("kind", ["BMP", "TIFF"])
def test_a_format_that_providers_refuse_becomes_png(kind):
    assert scale_down(picture(kind=kind), 100).media_type == "image/png"


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "PNG"), ("I;16", "PNG")])
def test_pictures_in_any_colour_mode_can_be_scaled(mode, kind):
    assert scale_down(encode(Image.new(mode, (40, 20)), kind), 10).height == 5


def test_scaling_keeps_transparency_and_a_photos_rotation():
    transparent = scale_down(encode(Image.new("RGBA", (40, 20)), "PNG"), 10)
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = scale_down(encode(Image.new("RGB", (40, 20)), "JPEG", exif=exif), 10)

    assert Image.open(io.BytesIO(transparent.data)).getpixel((0, 0))[3] == 0
    assert (rotated.width, rotated.height) == (5, 10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_decompression_bomb_is_not_decoded(side, recwarn):
    header = b"IHDR" + struct.pack(">II", side, side) + picture()[24:29]
    data = picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]

    assert scale_down(data, 100) is None
    assert not recwarn
