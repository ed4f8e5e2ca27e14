"""Put the characters of a PDF's page in reading order, and its form's values beside their labels.

PDFium's own order is right for text that runs from left to right. In Arabic or Hebrew it swaps the
letters of ligatures, the parts of codes and sometimes whole words, depending on the program that
wrote the file. So such a line is rebuilt from the positions of its characters.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from statistics import median

LINE_END_HYPHEN = "\ufffe"
"""PDFium joins two lines at a hyphen, and leaves this character or \\x02 in its place."""
RIGHT_TO_LEFT = re.compile(
    "[\u05d0-\u05f2\u0620-\u064a\u066e-\u06d3\u0710-\u07b1\ufb1d-\ufdfb\ufe70-\ufefc]"
)

# A gap that is wider than this share of the line's height is a space.
_SPACE_WIDTH = 0.09
_ORDERED_LIGATURE = re.compile("ل[اأإآ]|ا?لله")
_BRACKETS = ("()", "[]", "{}")
_MIRRORED = str.maketrans("()[]{}", ")(][}{")
# These patterns match a line's `directions`, which has R or L for a letter and 0 for a digit.
_NUMBER = r"(?:(?<![RL0])[-+−])?[$€£₪]?0(?:[-.,:/٫٬]?0)*%?"
_LEFT_TO_RIGHT_RUN = re.compile(rf"(?:{_NUMBER}-?)?L(?:[^R]*[L0])?|{_NUMBER}")
_RIGHT_TO_LEFT_RUN = re.compile("R(?:[^L]*R)?")


@dataclass(frozen=True, slots=True)
class Glyph:
    """A character, a ligature or an annotation, and the box that it takes up."""

    text: str
    left: float
    bottom: float
    right: float
    top: float
    origin: float
    """Where it is drawn from. The characters of a ligature share this."""
    center: float
    is_upright: bool = True


Line = list[Glyph]


def arrange(glyphs: list[Glyph], annotations: list[Glyph]) -> str:
    """Return a page's text, given its characters in PDFium's order."""
    lines = list(_lines(glyphs))
    for annotation in sorted(annotations, key=lambda glyph: (glyph.top, -glyph.left)):
        _insert(lines, replace(annotation, text=f" {annotation.text} "))
    texts = (_reading_order(line) if _is_right_to_left(line) else _text(line) for line in lines)
    text = "\n".join(re.sub(" {2,}", " ", text).strip() for text in texts)
    return re.sub(f"[\x02{LINE_END_HYPHEN}]\n", LINE_END_HYPHEN, text)


def _text(line: Line) -> str:
    """Return a line's text, with `^` before a digit that is raised, so that 10² is not 102."""
    pieces = [line[0].text]
    for before, glyph in pairwise(line):
        height = before.top - before.bottom
        is_raised = glyph.bottom > before.bottom + height / 5 and glyph.top - glyph.bottom < height
        is_exponent = is_raised and glyph.is_upright and (before.text + glyph.text).isdigit()
        pieces.append(f"^{glyph.text}" if is_exponent else glyph.text)
    return "".join(pieces)


def _is_mark(glyph: Glyph) -> bool:
    return unicodedata.category(glyph.text[0]) == "Mn"


def _is_annotation(glyph: Glyph) -> bool:
    return len(glyph.text) > 1 and glyph.text[0] == " "


def _is_right_to_left(line: Line) -> bool:
    letters = [glyph for glyph in line if RIGHT_TO_LEFT.match(glyph.text)]
    return bool(letters) and all(glyph.is_upright for glyph in letters)


def _letters(line: Line) -> Line:
    """Return the glyphs that take up room, whose positions are reliable."""
    return [glyph for glyph in line if glyph.text.strip() and not _is_mark(glyph)]


def _middle(line: Line) -> float:
    return median((glyph.bottom + glyph.top) / 2 for glyph in _letters(line) or line)


def _height(line: Line) -> float:
    heights = sorted(glyph.top - glyph.bottom for glyph in _letters(line) or line)
    return heights[len(heights) * 4 // 5]  # Some boxes are only as tall as their ink.


def _lines(glyphs: list[Glyph]) -> Iterator[Line]:
    """Split glyphs at PDFium's line breaks, except those that it adds at a vowel mark."""
    parts: list[Line] = [[]]
    for glyph in glyphs:
        if glyph.text not in "\r\n":
            parts[-1].append(glyph)
        if glyph.text in f"\n\x02{LINE_END_HYPHEN}":
            parts.append([])
    line: Line = []
    for part in filter(None, parts):
        if line and _letters(part):
            is_level = abs(_middle(part) - _middle(line)) < _height(line) / 3
            if not (is_level and (_is_right_to_left(line) or _is_right_to_left(part))):
                yield line
                line = []
        line += part
    if line:
        yield line


def _insert(lines: list[Line], annotation: Glyph) -> None:
    """Put an annotation in the nearest line that is level with it, or else below the nearest."""

    def distance(line: Line) -> float:
        glyphs = _letters(line) or line
        left, right = min(glyph.left for glyph in glyphs), max(glyph.right for glyph in glyphs)
        return max(left - annotation.right, annotation.left - right, 0)

    middles = list(map(_middle, lines))
    level = [
        line
        for line, middle in zip(lines, middles, strict=True)
        if annotation.bottom <= middle <= annotation.top
    ]
    if level:
        line = min(level, key=distance)
        before = [index for index, glyph in enumerate(line) if glyph.center < annotation.left]
        line.insert(max(before, default=-1) + 1, annotation)
        return
    gaps = {
        index: middle - annotation.top + distance(lines[index])
        for index, middle in enumerate(middles)
        if middle > annotation.top
    }
    lines.insert(min(gaps, key=gaps.__getitem__, default=-1) + 1, [annotation])


def _reading_order(line: Line) -> str:
    texts = _visual_order(line)
    directions = "".join(map(_direction, texts))
    if directions.count("R") >= directions.count("L") or re.fullmatch("[^L]*R.*R[^L]*", directions):
        return _reverse(texts, directions)
    for run in _RIGHT_TO_LEFT_RUN.finditer(directions):
        start, stop = run.span()
        texts[start:stop] = [_reverse(texts[start:stop], run[0])] + [""] * (stop - start - 1)
    return "".join(texts)


def _direction(text: str) -> str:
    if RIGHT_TO_LEFT.match(text):
        return "R"
    return "0" if text[0].isdigit() else "L" if text[0].isalpha() else text[0]


def _reverse(texts: list[str], directions: str) -> str:
    """Read from right to left, except in numbers and in words of other scripts."""
    pieces = [text.translate(_MIRRORED) if len(text) == 1 else text for text in texts]
    for run in _LEFT_TO_RIGHT_RUN.finditer(directions):
        start, stop = run.span()
        pieces[start:stop] = texts[start:stop][::-1]
    return "".join(reversed(pieces))


def _visual_order(line: Line) -> list[str]:
    """Return a line's letters, ligatures and spaces from left to right, each with its marks."""
    letters = _letters(line)
    groups = groupby(letters, lambda glyph: (glyph.origin, _is_annotation(glyph)))
    clusters = sorted(
        (_ligature(list(group)) for _, group in groups), key=lambda glyph: glyph.center
    )
    texts = [cluster.text for cluster in clusters]
    for mark in filter(_is_mark, line):
        distances = [
            (item.origin != mark.origin, abs(item.center - mark.center)) for item in clusters
        ]
        texts[distances.index(min(distances))] += mark.text
    space = _SPACE_WIDTH * _height(line)
    # Some boxes are narrow, so a word that PDFium has in one piece needs a wider gap to split.
    numbers = accumulate(glyph.text.isspace() for glyph in line)
    words = {
        glyph.origin: number
        for glyph, number in zip(line, numbers, strict=True)
        if RIGHT_TO_LEFT.match(glyph.text)
    }
    spaced = texts[:1]
    for (left, right), text in zip(pairwise(clusters), texts[1:], strict=True):
        is_one_word = words.get(left.origin, -1) == words.get(right.origin)
        has_space = right.left - left.right > space * (3 if is_one_word else 1)
        spaced += [" ", text] if has_space else [text]
    # PDFium mirrors only some brackets, so the side that their text is on decides.
    for index, (before, text, after) in enumerate(
        zip([" ", *spaced], spaced, [*spaced[1:], " "], strict=False)
    ):
        for pair in _BRACKETS:
            if text in pair and before[0].isalnum() != after[0].isalnum():
                spaced[index] = pair[before[0].isalnum()]
    return spaced


def _ligature(glyphs: list[Glyph]) -> Glyph:
    """Join the characters that are drawn as one, in reading order."""
    text = "".join(glyph.text for glyph in glyphs)
    if RIGHT_TO_LEFT.match(text) and not _ORDERED_LIGATURE.fullmatch(text):
        # PDFium has reversed them, unless each has a position of its own.
        ordered = sorted(glyphs, key=lambda glyph: glyph.center)[::-1]
        text = "".join(glyph.text for glyph in ordered)
    left, right = min(glyphs[0].origin, glyphs[0].left), max(glyph.right for glyph in glyphs)
    center = sum(glyph.center for glyph in glyphs) / len(glyphs)
    return replace(glyphs[0], text=text, left=left, right=right, center=center)
