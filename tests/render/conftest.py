import pytest


@pytest.fixture(scope="module")
def browser(request):
    from tests.render.viewer.browser import launched  # only the viewer's tests need Playwright

    with launched(request.config.getoption("firefox")) as browser:
        yield browser


@pytest.fixture
def viewer(browser, tmp_path):
    from tests.render.viewer.browser import watched

    with watched(browser, tmp_path) as viewer:
        yield viewer
