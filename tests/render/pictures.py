"""Read an SVG as a browser would."""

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
        return "\n".join("".join(text.itertext()) for text in self.having("graph")[0].findall(f"{SVG}text"))

    def box(self, words):
        return next(g for g in self.having("node") if words in text_of(g))

    def red_pixels(self):
        """The height of the red node's smallest text, with the picture scaled to fit 1440 by 900."""
        _, _, width, height = map(float, self.root.get("viewBox").split())
        sizes = [float(each.get("font-size")) for each in self.red.iter() if each.get("font-size")]
        return min(sizes) * min(1440 / width, 900 / height)


def text_of(element):
    lines = ("".join(text.itertext()) for text in element.iter(f"{SVG}text"))
    return "\n".join(" ".join(line.split()) for line in lines)


def tooltip_of(element):
    return element.findtext(f"{SVG}title")


def bold_in(element):
    return [each.text for each in element.iter() if each.get("font-weight") == "bold"]
