"""Finish Graphviz's SVG for a browser: real tooltips, and lines of text that survive a change of font."""

import math
import re

from fxdebug.render.picture import style
from fxdebug.text import xml

# Graphviz escapes every < and > in text, so these can't match inside the user's words.
_GROUP = re.compile(r'(<g id="([^"]*)" class="([^"]*)"[^>]*>)\s*<title>[^<]*</title>(.*?)(?=</?g[ >])', re.DOTALL)
_TEXTS = re.compile(r"((?:<text [^>]*>[^<]*</text>\s*)+)")
_TEXT = re.compile(r"<text ([^>]*)>([^<]*)</text>")
_ATTRIBUTE = re.compile(r'([\w:-]+)="([^"]*)"')
_OUTLINE = re.compile(r'<(?:path|polygon) [^>]*\b(?:d|points)="([^"]*)"|<ellipse [^>]*\bcx="([^"]*)"')
_X = re.compile(r"(-?[\d.]+),-?[\d.]+")
# By class, the widest outline to centre text in. In the graph's own label that takes the legend, not the background.
_WIDEST = {"node": math.inf, "graph": 160}

Span = tuple[dict[str, str], str]


def finish(svg: str, tooltips: dict[str, str]) -> str:
    """The SVG with its tooltips and its text set. `tooltips` holds the text for the id of each box and outline."""

    def group(match: re.Match[str]) -> str:
        opening, name, classes, body = match.groups()
        title = f"\n<title>{xml(tooltips[name])}</title>" if name in tooltips else ""
        widest = _WIDEST.get(classes.partition(" ")[0], 0)
        return opening + title + _set_texts(body, widest)

    body = re.sub(r"<!--.*?-->\s*", "", svg[svg.index("<svg") :].replace("\r\n", "\n"), flags=re.DOTALL)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + _GROUP.sub(group, body)


def _set_texts(body: str, widest: float) -> str:
    """Set each run of text, centred in the outline before it if that is no wider than `widest`."""
    parts = _TEXTS.split(body)
    for index in range(1, len(parts), 2):
        xs = _outline_xs(parts[index - 1])
        centre = (min(xs) + max(xs)) / 2 if xs and max(xs) - min(xs) < widest else None
        parts[index] = _set_lines(parts[index], centre)
    return "".join(parts)


def _outline_xs(svg: str) -> list[float]:
    """The x of each point of the first outline, or that of its centre if it is an ellipse."""
    outline = _OUTLINE.search(svg)
    if outline is None:
        return []
    points, centre = outline.groups()
    return [float(centre)] if centre else [float(x) for x in _X.findall(points)]


def _set_lines(texts: str, centre: float | None) -> str:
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
    return "".join(_line(spans, centre) for spans in lines)


def _continues(before: dict[str, str], after: dict[str, str]) -> bool:
    level = abs(float(after["y"]) - float(before["y"])) < 3
    return level and before.get("text-anchor") == after.get("text-anchor") == "start"


def _line(spans: list[Span], centre: float | None) -> str:
    first = spans[0][0]
    outer = {key: value for key, value in first.items() if all(key in other for other, _ in spans)}
    outer["xml:space"] = "preserve"
    outer["font-size"] = min((attributes["font-size"] for attributes, _ in spans), key=float)
    if centre is not None:
        outer |= {"text-anchor": "middle", "x": f"{centre:.2f}"}
    content = ""
    for attributes, text in spans:
        own = {k: v for k, v in attributes.items() if k not in ("x", "y", "text-anchor") and outer.get(k) != v}
        content += f"<tspan {_written(own)}>{text}</tspan>" if own else text
    return f"<text {_written(outer)}>{content}</text>\n"


def _written(attributes: dict[str, str]) -> str:
    return " ".join(f'{key}="{value}"' for key, value in attributes.items())
