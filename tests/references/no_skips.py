"""A pytest plugin for `make test-peers`, under which a test that skips has failed."""

import pytest


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may skip here: {report.longrepr}"
    return report
