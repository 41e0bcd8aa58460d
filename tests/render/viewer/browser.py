"""The HTML viewer, open in a real browser."""

import contextlib
import shutil
from pathlib import Path

import pytest

from fxdebug.render.viewer.html import to_html

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_WINDOW = {"width": 1280, "height": 800}
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Playwright gives Firefox a new profile without updates or telemetry. These stop its other requests.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.update.enabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}


def installed_firefox():
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    return path or pytest.skip("this test needs Firefox, such as Debian's firefox-esr")


def is_firefox(page):
    return page.context.browser.browser_type.name == "firefox"


@contextlib.contextmanager
def launched(firefox=None):
    """Hold this for one test module at most: Playwright keeps an event loop running meanwhile."""
    api = pytest.importorskip("playwright.sync_api", reason="the browser tests need Playwright")
    with api.sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, _NAMES)), playwright.chromium.executable_path)
        if not (firefox or Path(path).exists()):
            pytest.skip("the browser tests need Chromium: install it, or run `playwright install chromium`")
        if firefox:
            own = {"channel": "moz-firefox", "firefox_user_prefs": _PREFERENCES}  # a stock one, through WebDriver BiDi
            browser = playwright.firefox.launch(executable_path=firefox, **own)
        else:
            browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        yield browser
        browser.close()


def reset(page):
    """Undo what a test may have set, and what outlasts the loading of another file."""
    page.keyboard.up("Control")
    page.mouse.move(0, 0)
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(_WINDOW)


@contextlib.contextmanager
def watched(page, folder):
    """A viewer that must log no error and request nothing but its own file."""
    viewer, complaints, requests = Viewer(page, folder / "report.html"), [], []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(error.stack),
        "request": lambda request: requests.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield viewer
    viewer.settle()  # so that what the last action logs is heard by this test
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert complaints == []
    unseen = {viewer.path.as_uri()} if is_firefox(page) else set()  # it tells of no local file
    assert {url for url in requests if not url.startswith("data:")} | unseen == {viewer.path.as_uri()}


class Viewer:
    def __init__(self, page, path):
        self.page, self.path = page, path

    def load(self, text):
        self.path.write_text(text, encoding="utf-8")
        self.page.goto(self.path.as_uri())

    def open(self, run, **view_options):
        self.load(to_html(run, **view_options))
        self.page.locator("#panel h2").wait_for()

    def settle(self):
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.settle()

    def search(self, query):
        """The names in the list of matches."""
        self.page.fill("#search", query)
        return self.page.locator("#results b").all_text_contents()

    def node(self, name):
        return self.page.locator(f'.node[data-name="{name}"]')

    def fold(self, title):
        return self.page.locator(f'.fold[data-title="{title}"]')

    def heading(self, title):
        return self.page.locator(f'.heading[data-title="{title}"]')

    def text(self, selector):
        return self.page.locator(selector).text_content()

    def section(self, title):
        return self.page.locator(f'#panel section:has(h3:text-is("{title}"))')

    def selected(self):
        return self.page.locator(".node.selected, .fold.selected").get_attribute("data-title")

    def place(self, box):
        """Where the box's middle is, in pixels from the middle of the canvas."""
        self.settle()
        inner, outer = box.locator(".body").last.bounding_box(), self.page.locator("#canvas").bounding_box()
        return tuple(
            round(inner[start] + inner[size] / 2 - outer[start] - outer[size] / 2)
            for start, size in (("x", "width"), ("y", "height"))
        )

    def is_in_view(self, element, within="#canvas"):
        self.settle()
        inner, outer = element.bounding_box(), self.page.locator(within).bounding_box()
        sides = (("x", "width"), ("y", "height"))
        return all(outer[at] <= inner[at] <= outer[at] + outer[size] - inner[size] + 1 for at, size in sides)

    def width(self, box):
        self.settle()
        return box.locator(".body").last.bounding_box()["width"]

    def style(self, element, name):
        return element.evaluate("(element, name) => getComputedStyle(element)[name]", name)
