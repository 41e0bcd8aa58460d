import pytest

from fxdebug.trackers.handler import LOGGER, Tracker


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch, without_pictures):
    monkeypatch.setattr(LOGGER, "handlers", list(LOGGER.handlers))


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    """W&B reaches no server, and writes nothing into the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield


@pytest.fixture
def text_only(monkeypatch):
    """For tests of where a report goes, whose time would mostly go to Graphviz."""
    monkeypatch.setattr(Tracker, "picture_of", lambda self, report: None)
