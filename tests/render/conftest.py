import pytest

from tests.render.viewer.browser import launched, reset, watched


@pytest.fixture(scope="module")
def shared_page(request):
    """A new page costs five times as much as loading a file into this one."""
    with launched(request.config.getoption("firefox")) as browser:
        yield browser.new_page()


@pytest.fixture
def page(shared_page):
    reset(shared_page)
    return shared_page


@pytest.fixture
def viewer(page, tmp_path):
    with watched(page, tmp_path) as viewer:
        yield viewer
