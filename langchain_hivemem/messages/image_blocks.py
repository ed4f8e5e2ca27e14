"""Image content blocks in each provider's format: reading, scaling and token costs.

An image that is given by URL is never fetched.
"""

import base64
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

Block = dict[str, Any]

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
# This is 5 MB as base64, which is Claude's limit on Bedrock and Vertex.
MAX_SENT_BYTES = 3_750_000
# The size to assume for an image that cannot be read, such as one that is given by URL.
DEFAULT_IMAGE_SIZE = (1024, 1024)

_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
_MEDIA_TYPE_KEYS = ("mime_type", "mimeType", "media_type")
# The keys that lead to inline data, in OpenAI's, LangChain's, Anthropic's, Gemini's, MCP's and
# Bedrock's blocks.
_WRAPPER_KEYS = ("image_url", "source", "image", "value", "document", "video", "audio")
_URL_KEYS = ("image_url", "url")
_PAYLOAD_KEYS = ("base64", "data", "bytes", "result")

# Gemini 3 charges this for an image of any size, at its default resolution.
_GEMINI_TOKENS = 1120
_CLAUDE_MAX_TOKENS = 4784


@dataclass(frozen=True)
class _PatchPricing:
    """How a family of OpenAI models charges for an image's 32-pixel patches."""

    family: re.Pattern[str]
    max_patches: int
    tokens_per_patch: float


_PATCH_PRICINGS = [
    _PatchPricing(re.compile(r"gpt-4\.1-nano"), 1536, 2.46),
    _PatchPricing(re.compile(r"o4-mini|gpt-5-(?:mini|nano)"), 1536, 1.72),
    _PatchPricing(re.compile(r"gpt-4\.1-mini"), 6144, 1.62),
    _PatchPricing(re.compile(r"gpt-5\.[23]"), 6144, 1.2),
    _PatchPricing(re.compile(r"gpt-5\.4"), 2500, 1.2),
    _PatchPricing(re.compile(r"gpt-5\.5"), 10_000, 1.2),
    _PatchPricing(re.compile(r"gpt-5\.[6-9]|gpt-[6-9]"), 30_000, 1.2),
]


@dataclass(frozen=True)
class Picture:
    """An undamaged image in a format that providers accept."""

    data: bytes
    media_type: str
    width: int
    height: int

    def block(self) -> Block:
        """Return the picture as LangChain's standard image block."""
        return {"type": "image", "base64": _to_base64(self.data), "mime_type": self.media_type}


def is_image(block: object) -> bool:
    """Return whether a content block is an image, either inline or by reference."""
    match block:
        case {"type": "image" | "image_url" | "input_image"} | {"image": {"source": _}}:
            return True
        case {"type": "media" | "file" | "file_data", "mime_type": str(media_type)}:
            return media_type.startswith("image/")
        case {"type": "image_generation_call", "result": str()}:
            return True
        case {"type": "non_standard", "value": inner}:
            return is_image(inner)
    return False


def inline_bytes(block: Mapping[str, Any]) -> bytes | None:
    """Return the decoded bytes of an image block.

    The result is None if the block only refers to an image, and empty if its base64 is invalid.
    """
    payload = inline_payload(block)
    if not isinstance(payload, str):
        return payload
    try:
        return base64.b64decode(payload.partition(",")[2] if _is_data_url(payload) else payload)
    except ValueError:
        return b""


def inline_payload(block: Mapping[str, Any]) -> str | bytes | None:
    """Return a block's inline data without decoding it: a data URL, base64 text or bytes."""
    for key, value in block.items():
        if key in _WRAPPER_KEYS and isinstance(value, dict):
            return inline_payload(value)
        if _holds_data(key, value):
            payload: str | bytes = value
            return payload
    return None


def with_picture(block: Mapping[str, Any], picture: Picture) -> Block:
    """Return a copy of an inline image block that holds `picture`, in the same block format."""
    updated = dict(block)
    for key, value in block.items():
        if key in _WRAPPER_KEYS and isinstance(value, dict):
            updated[key] = with_picture(value, picture)
        elif key in _MEDIA_TYPE_KEYS:
            updated[key] = picture.media_type
        elif key == "format":
            updated[key] = picture.media_type.removeprefix("image/")
        elif _holds_data(key, value):
            prefix = f"data:{picture.media_type};base64," if _is_data_url(value) else ""
            is_bytes = isinstance(value, bytes)
            updated[key] = picture.data if is_bytes else prefix + _to_base64(picture.data)
    return updated


def scale_down(data: bytes, max_side: int, max_bytes: int = MAX_BYTES) -> Picture | None:
    """Return the image in `data`, scaled to at most `max_bytes` and `max_side` pixels a side.

    An image that already fits, in a format that providers accept, keeps its bytes. Return None if
    `data` is damaged, is not an image, or exceeds `MAX_BYTES` or `MAX_PIXELS`.
    """
    if len(data) > MAX_BYTES:
        return None
    try:
        with _open_image(data) as image:
            if image.width * image.height > MAX_PIXELS:
                return None
            if (
                max(image.size) > max_side
                or len(data) > max_bytes
                or image.format not in _MEDIA_TYPES
            ):
                return _reencode(image, max_side, max_bytes)
            picture = Picture(data, _MEDIA_TYPES[image.format], *image.size)
            # Decoding checks for damage. A JPEG can be decoded faster at an eighth of its size.
            image.draft(None, (1, 1))
            image.load()
            return picture
    except Exception:  # Pillow's decoders raise many types of error on damaged data.
        return None


def image_tokens(width: int, height: int, model: str | None) -> int:
    """Return an image's cost at the default detail level, by the provider's published formula.

    An unknown model is counted as GPT-4o.
    """
    name = (model or "").lower()
    if "claude" in name:
        return min(_count_tiles(width, height, 28), _CLAUDE_MAX_TOKENS)
    if "gemini" in name:
        return _GEMINI_TOKENS
    for pricing in _PATCH_PRICINGS:
        if pricing.family.search(name):
            patches = min(_count_tiles(width, height, 32), pricing.max_patches)
            return ceil(patches * pricing.tokens_per_patch)
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * _count_tiles(max(1, int(width * scale)), max(1, int(height * scale)), 512)


def _count_tiles(width: int, height: int, side: int) -> int:
    return ceil(width / side) * ceil(height / side)


def _open_image(data: bytes) -> "ImageFile":
    from PIL import Image

    # `Image.open` would warn about an enormous image, and would run Ghostscript on PostScript.
    Image.init()
    for name in (*_MEDIA_TYPES, "BMP", "TIFF", "AVIF"):
        with suppress(KeyError):
            reader, accepts = Image.OPEN[name]
            if accepts and accepts(data[:16]) is True:
                return reader(io.BytesIO(data), "")
    raise ValueError("not an image")


def _reencode(image: "Image", max_side: int, max_bytes: int) -> Picture:
    from PIL import ImageOps

    is_photo = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
    image.draft(None, (max_side, max_side))
    # The output has no EXIF data, so a photo's rotation must be applied to its pixels.
    upright = _to_eight_bits(ImageOps.exif_transpose(image))
    scaled = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    scaled.thumbnail((max_side, max_side))
    if scaled.mode == "RGBA" and scaled.getchannel("A").getextrema() == (255, 255):
        scaled = scaled.convert("RGB")
    lossy_format = "WEBP" if scaled.mode == "RGBA" else "JPEG"
    output_format = lossy_format if is_photo else "PNG"
    while True:
        output = io.BytesIO()
        scaled.save(output, output_format, quality=85)
        if output.tell() <= max_bytes or max(scaled.size) == 1:
            return Picture(output.getvalue(), _MEDIA_TYPES[output_format], *scaled.size)
        if output_format == lossy_format:
            side = max(1, int(max(scaled.size) * 0.95 * (max_bytes / output.tell()) ** 0.5))
            scaled.thumbnail((side, side))
        output_format = lossy_format


def _to_eight_bits(image: "Image") -> "Image":
    """Scale 16- and 32-bit grayscale to 8 bits. Pillow would clip levels above 255 to white."""
    if image.mode[0] not in "IF":
        return image
    levels = image.convert("F")
    brightest: Any = levels.getextrema()[1]
    common_maximums = (65_535,) if image.mode.startswith("I;16") else (1, 255, 65_535)
    white = next((level for level in common_maximums if brightest <= level), brightest)
    return levels.point(lambda level: level * (255 / white) + 0.5).convert("L")


def _holds_data(key: str, value: object) -> bool:
    if key in _URL_KEYS:
        return _is_data_url(value)
    return key in _PAYLOAD_KEYS and isinstance(value, str | bytes)


def _is_data_url(value: object) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
