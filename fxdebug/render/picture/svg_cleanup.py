"""Finish Graphviz's SVG for a browser: real tooltips, and lines of text that survive a change of font."""

import re

from fxdebug.render.picture import style
from fxdebug.text import xml

# Graphviz escapes every < and > in text, so these can't match inside the user's words.
_GROUP = re.compile(r'(<g id="([^"]*)" class="([^"]*)"[^>]*>)\s*<title>[^<]*</title>(.*?)(?=</?g[ >])', re.DOTALL)
_TEXTS = re.compile(r"((?:<text [^>]*>[^<]*</text>\s*)+)")
_TEXT = re.compile(r"<text ([^>]*)>([^<]*)</text>")
_ATTRIBUTE = re.compile(r'([\w:-]+)="([^"]*)"')
_OUTLINE = re.compile(r'<(?:path|polygon) [^>]*\b(?:d|points)="([^"]*)"|<ellipse [^>]*\bcx="([^"]*)" cy="([^"]*)"')
_POINT = re.compile(r"(-?[\d.]+),(-?[\d.]+)")
_RED = re.compile(r'<g id="[^"]*" class="node failed\b')
_SHIFT = re.compile(r"translate\((-?[\d.]+)[ ,](-?[\d.]+)\)")
_LEADING, _ASCENT = 1.17, 0.78  # a line's height as a share of its size, and the share of that above its baseline

Span = tuple[dict[str, str], str]


def finish(svg: str, tooltips: dict[str, str]) -> str:
    """What the SVG holds, with its text set. `tooltips` has the text for the id of each box and outline."""

    def group(match: re.Match[str]) -> str:
        opening, name, classes, body = match.groups()
        title = f"\n<title>{xml(tooltips[name])}</title>" if name in tooltips else ""
        return opening + title + _set_texts(body, is_centred=classes.startswith("node"))

    inside = svg[svg.index(">", svg.index("<svg")) + 1 : svg.rindex("</svg>")]
    return _GROUP.sub(group, re.sub(r"<!--.*?-->\s*", "", inside.replace("\r\n", "\n"), flags=re.DOTALL))


def red_corner(svg: str) -> tuple[float, float]:
    """The bottom right corner of the red node, or the top left of the graph if it has none."""
    red, shift = _RED.search(svg), _SHIFT.search(svg)
    if red is None or shift is None:
        return 0, 0
    xs, ys = zip(*_outline(svg[red.start() :]), strict=True)
    return max(xs) + float(shift[1]), max(ys) + float(shift[2])


def _set_texts(body: str, *, is_centred: bool) -> str:
    """Set each run of text, perhaps centred in the outline before it."""
    parts = _TEXTS.split(body)
    for index in range(1, len(parts), 2):
        points = _outline(parts[index - 1]) if is_centred else []
        centre = [(min(places) + max(places)) / 2 for places in zip(*points, strict=True)]
        parts[index] = _set_lines(parts[index], centre)
    return "".join(parts)


def _outline(svg: str) -> list[tuple[float, float]]:
    """The points of the first outline, or its centre if it is an ellipse."""
    outline = _OUTLINE.search(svg)
    if outline is None:
        return []
    points, *centre = outline.groups()
    return [(float(x), float(y)) for x, y in (_POINT.findall(points) if points else [centre])]


def _set_lines(texts: str, centre: list[float]) -> str:
    """Join the pieces of each line into one text that flows. Graphviz places each by the widths of its own fonts."""
    lines: list[list[Span]] = []
    for settings, text in _TEXT.findall(texts):
        attributes = dict(_ATTRIBUTE.findall(settings))
        family = attributes.get("font-family", "").partition(",")[0]
        if family in style.FAMILIES:
            attributes["font-family"] = style.FAMILIES[family]
        if lines and _continues(lines[-1][-1][0], attributes):
            lines[-1].append((attributes, text))
        else:
            lines.append([(attributes, text)])
    if not centre:
        return "".join(_line(spans, {}) for spans in lines)
    # The lines are also stacked anew. Graphviz sets those in one style lower than those in several.
    heights = [_LEADING * max(float(attributes["font-size"]) for attributes, _ in spans) for spans in lines]
    top, written = centre[1] - sum(heights) / 2, ""
    for spans, height in zip(lines, heights, strict=True):
        baseline = top + _ASCENT * height
        written += _line(spans, {"text-anchor": "middle", "x": f"{centre[0]:.2f}", "y": f"{baseline:.2f}"})
        top += height
    return written


def _continues(before: dict[str, str], after: dict[str, str]) -> bool:
    level = abs(float(after["y"]) - float(before["y"])) < 3
    return level and before.get("text-anchor") == after.get("text-anchor") == "start"


def _line(spans: list[Span], place: dict[str, str]) -> str:
    first = spans[0][0]
    outer = {key: value for key, value in first.items() if all(key in other for other, _ in spans)}
    outer["xml:space"] = "preserve"
    outer["font-size"] = min((attributes["font-size"] for attributes, _ in spans), key=float)
    outer |= place
    content = ""
    for attributes, text in spans:
        own = {k: v for k, v in attributes.items() if k not in ("x", "y", "text-anchor") and outer.get(k) != v}
        content += f"<tspan {_written(own)}>{text}</tspan>" if own else text
    return f"<text {_written(outer)}>{content}</text>\n"


def _written(attributes: dict[str, str]) -> str:
    return " ".join(f'{key}="{value}"' for key, value in attributes.items())
