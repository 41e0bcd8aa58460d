import pytest

from fxdebug.job.job import Job
from tests.support import line_of, loaded, program, red, said


@pytest.fixture
def run(reports, capsys, without_pictures):
    """Run a job to its end, as `fxdebug run` does. Gives its one report, or None if not a word was said."""

    def run(job, *args, **options):
        with program(**options):
            job(*args)
        Job.current.end()
        found = loaded(reports)
        assert len(found) == capsys.readouterr().err.count("  cause ") <= 1
        return found[0] if found else None

    return run


@pytest.fixture
def expect(run):
    """Run a job, and check what its report says and at which code. Without any words it has to stay quiet."""

    def expect(job, words="", code=""):
        report = run(job)
        if not words:
            assert report is None, said(report)
            return None
        assert report.failure.kind == "mistake"
        assert words in said(report)
        assert code in line_of(red(report))
        return report

    return expect
