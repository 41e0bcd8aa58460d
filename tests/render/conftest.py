import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.render.viewer.browser import chromium  # only the viewer's tests need Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture
def viewer(browser, tmp_path):
    from tests.render.viewer.browser import watched

    with watched(browser, tmp_path) as viewer:
        yield viewer
