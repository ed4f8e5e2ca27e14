"""Image blocks in every provider's spelling, and the pictures in them. No URL is ever fetched.

What an image costs, by each provider's published formula.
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
# As base64 this is 5 MB, the most that Claude takes on Bedrock and Vertex.
MAX_SENT_BYTES = 3_750_000

_ACCEPTED = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
_MEDIA_TYPE_KEYS = ("mime_type", "mimeType", "media_type")
# The keys that lead to inline data, in OpenAI's, LangChain's, Anthropic's, Gemini's, MCP's and
# Bedrock's blocks.
_WRAPPERS = ("image_url", "source", "image", "value", "document", "video", "audio")
_URLS = ("image_url", "url")
_PAYLOADS = ("base64", "data", "bytes", "result")


@dataclass(frozen=True)
class Picture:
    """A whole image, in a format that providers accept."""

    data: bytes
    media_type: str
    width: int
    height: int

    def block(self) -> Block:
        """Return the picture as LangChain's standard image block."""
        return {"type": "image", "base64": _encoded(self.data), "mime_type": self.media_type}


def is_image(block: object) -> bool:
    """Say whether a content block is an image, inline or by reference."""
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
    """Return the bytes in an image block: None if it only refers to them, b"" if not base64."""
    payload = inline_payload(block)
    if not isinstance(payload, str):
        return payload
    try:
        return base64.b64decode(payload.partition(",")[2] if _is_data_url(payload) else payload)
    except ValueError:
        return b""


def inline_payload(block: Mapping[str, Any]) -> str | bytes | None:
    """Return an image block's data as it is written there: a data URL, base64 or bytes."""
    for key, value in block.items():
        if key in _WRAPPERS and isinstance(value, dict):
            return inline_payload(value)
        if _holds_data(key, value):
            payload: str | bytes = value
            return payload
    return None


def with_picture(block: Mapping[str, Any], picture: Picture) -> Block:
    """Return an inline image block in the same spelling, holding `picture`."""
    changed = dict(block)
    for key, value in block.items():
        if key in _WRAPPERS and isinstance(value, dict):
            changed[key] = with_picture(value, picture)
        elif key in _MEDIA_TYPE_KEYS:
            changed[key] = picture.media_type
        elif key == "format":
            changed[key] = picture.media_type.removeprefix("image/")
        elif _holds_data(key, value):
            prefix = f"data:{picture.media_type};base64," if _is_data_url(value) else ""
            raw = isinstance(value, bytes)
            changed[key] = picture.data if raw else prefix + _encoded(picture.data)
    return changed


def scale_down(data: bytes, max_side: int, max_bytes: int = MAX_BYTES) -> Picture | None:
    """Return the picture in `data`, in at most `max_bytes` and with no side over `max_side`.

    Its bytes are `data` itself if they will do. Return None if `data` is no whole image, or is
    past `MAX_BYTES` or `MAX_PIXELS`.
    """
    if len(data) > MAX_BYTES:
        return None
    try:
        with _open(data) as image:
            if image.width * image.height > MAX_PIXELS:
                return None
            if max(image.size) > max_side or len(data) > max_bytes or image.format not in _ACCEPTED:
                return _redrawn(image, max_side, max_bytes)
            picture = Picture(data, _ACCEPTED[image.format], *image.size)
            image.draft(None, (1, 1))  # A JPEG can prove itself whole at an eighth of its size.
            image.load()
            return picture
    except Exception:  # Pillow's decoders raise many kinds on damaged data.
        return None


def _open(data: bytes) -> "ImageFile":
    from PIL import Image

    # `Image.open` would warn of an enormous image, and would hand PostScript to another program.
    Image.init()
    for name in (*_ACCEPTED, "BMP", "TIFF", "AVIF"):
        with suppress(KeyError):
            reader, recognises = Image.OPEN[name]
            if recognises and recognises(data[:16]) is True:
                return reader(io.BytesIO(data), "")
    raise ValueError("not an image")


def _redrawn(image: "Image", max_side: int, max_bytes: int) -> Picture:
    from PIL import ImageOps

    is_photo = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
    image.draft(None, (max_side, max_side))
    # The copy has no EXIF data, so a photo's rotation goes into its pixels.
    upright = _in_eight_bits(ImageOps.exif_transpose(image))
    scaled = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    scaled.thumbnail((max_side, max_side))
    if scaled.mode == "RGBA" and scaled.getchannel("A").getextrema() == (255, 255):
        scaled = scaled.convert("RGB")
    lossy = "WEBP" if scaled.mode == "RGBA" else "JPEG"
    kind = lossy if is_photo else "PNG"
    while True:
        out = io.BytesIO()
        scaled.save(out, kind, quality=85)
        if out.tell() <= max_bytes or max(scaled.size) == 1:
            return Picture(out.getvalue(), _ACCEPTED[kind], *scaled.size)
        if kind == lossy:
            side = max(1, int(max(scaled.size) * 0.95 * (max_bytes / out.tell()) ** 0.5))
            scaled.thumbnail((side, side))
        kind = lossy


def _in_eight_bits(image: "Image") -> "Image":
    """Scale deep grey levels down. Pillow's own conversion turns all above 255 white."""
    if image.mode[0] not in "IF":
        return image
    levels = image.convert("F")
    brightest: Any = levels.getextrema()[1]
    usual = (65_535,) if image.mode.startswith("I;16") else (1, 255, 65_535)
    white = next((level for level in usual if brightest <= level), brightest)
    return levels.point(lambda level: level * (255 / white) + 0.5).convert("L")


def _holds_data(key: str, value: object) -> bool:
    if key in _URLS:
        return _is_data_url(value)
    return key in _PAYLOADS and isinstance(value, str | bytes)


def _is_data_url(value: object) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


# An image that is given by URL is never fetched, so its size is a guess.
USUAL_SIZE = (1024, 1024)

# Gemini 3 spends this on an image of any size, at its default resolution.
_GEMINI_TOKENS = 1120
_CLAUDE_MOST_TOKENS = 4784
# OpenAI's models that count 32-pixel patches: the most patches, and the tokens for each.
_PATCH_MODELS = [
    (re.compile(r"gpt-4\.1-nano"), 1536, 2.46),
    (re.compile(r"o4-mini|gpt-5-(?:mini|nano)"), 1536, 1.72),
    (re.compile(r"gpt-4\.1-mini"), 6144, 1.62),
    (re.compile(r"gpt-5\.[23]"), 6144, 1.2),
    (re.compile(r"gpt-5\.4"), 2500, 1.2),
    (re.compile(r"gpt-5\.5"), 10_000, 1.2),
    (re.compile(r"gpt-5\.[6-9]|gpt-[6-9]"), 30_000, 1.2),
]


def image_tokens(width: int, height: int, model: str | None) -> int:
    """Count an image at the model's default detail. An unknown model counts as GPT-4o."""
    name = (model or "").lower()
    if "claude" in name:
        return min(_squares(width, height, 28), _CLAUDE_MOST_TOKENS)
    if "gemini" in name:
        return _GEMINI_TOKENS
    for family, most_patches, tokens in _PATCH_MODELS:
        if family.search(name):
            return ceil(min(_squares(width, height, 32), most_patches) * tokens)
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * _squares(max(1, int(width * scale)), max(1, int(height * scale)), 512)


def _squares(width: int, height: int, side: int) -> int:
    return ceil(width / side) * ceil(height / side)
