"""Read an SVG as a browser would."""

import re
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


class Picture:
    def __init__(self, svg):
        self.root = ElementTree.fromstring(svg.encode())

    def having(self, *classes):
        return [g for g in self.root.iter(f"{SVG}g") if set(classes) <= set(g.get("class", "").split())]

    @property
    def red(self):
        (only,) = self.having("node", "failed")
        return only

    @property
    def header(self):
        """Its lines are run together, since they break wherever the column ends."""
        return " ".join(text_of(self.having("header")[0]).split())

    def box(self, words):
        return next(g for g in self.having("node") if words in text_of(g))

    def red_corner(self):
        """Its bottom right corner."""
        shifts = [numbers_in(g.get("transform").partition("translate")[2]) for g in self.having() if g.get("transform")]
        left, top = map(sum, zip(*shifts, strict=True))
        outline = numbers_in(self.red.find(f"{SVG}path").get("d"))
        return left + max(outline[::2]), top + max(outline[1::2])

    def is_read_at_once(self):
        """Whether no text is below 11 px, and the red node lies within a window of 1280 by 720."""
        sizes = [float(each.get("font-size")) for each in self.root.iter() if each.get("font-size")]
        right, bottom = self.red_corner()
        return min(sizes) >= 11 and right <= 1280 and bottom <= 720


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def text_of(element):
    lines = ("".join(text.itertext()) for text in element.iter(f"{SVG}text"))
    return "\n".join(" ".join(line.split()) for line in lines)


def tooltip_of(element):
    return element.findtext(f"{SVG}title")


def bold_in(element):
    return [each.text for each in element.iter() if each.get("font-weight") == "bold"]
