"""`pytest --fxdebug`: a failing test's report gets the summary and the picture's path.

pytest loads this for every project, so without the flag it imports nothing more. It also has to load in old releases
of pytest and pluggy, which lack the types that are named here and know only `hookwrapper`.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("fxdebug").addoption(
        "--fxdebug",
        action="store_true",
        help="draw the model's graph, with the failing node in red, when a test fails",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--fxdebug"):
        config.pluginmanager.register(_Watcher(), "fxdebug-watcher")


class _Watcher:
    """Checks each test as `fxdebug run` would, but holds the reports back until a test turns out to have failed."""

    def __init__(self) -> None:
        self._failures: list[Any] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        from fxdebug.checking.checked import checking_a_test

        try:
            with checking_a_test(self._failures):
                yield
        finally:
            self._failures.clear()

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        from fxdebug.program.recorder import checking_the_program

        with contextlib.ExitStack() as program:
            program.enter_context(checking_the_program())
            outcome = yield
            if outcome.excinfo is not None:  # pluggy hands the test's exception over, and doesn't raise it here
                program.__exit__(*outcome.excinfo)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        from fxdebug.blame.exception import causes

        outcome = yield
        if outcome.excinfo is not None:
            return
        test_report = outcome.get_result()
        if test_report.failed:
            chain = list(causes(call.excinfo.value)) if call.excinfo else []
            # An exception that the test caught is not why it failed. A NaN that it was only warned of may be.
            raised = [failure for failure in self._failures if any(failure.error is error for error in chain)]
            warned = [failure for failure in self._failures if failure.error is None]
            text = io.StringIO()
            for failure in warned[:1] + raised:
                failure.publish(text)
            if text.getvalue():
                _attach(test_report, text.getvalue())
        if call.when != "setup" or test_report.failed:
            self._failures.clear()


def _attach(test_report: pytest.TestReport, summary: str) -> None:
    """Add the summary to the failure itself, which is shown whatever `--show-capture` says, and reaches JUnit XML."""
    if hasattr(test_report.longrepr, "addsection"):
        test_report.longrepr.addsection("fxdebug", summary)  # type: ignore[union-attr]
    else:
        test_report.sections.append(("fxdebug", summary))
