"""A pytest plugin for CI, which has every tool: a test that is skipped or not collected counts as a failure."""

import pytest

EXCUSES = ("this system allows no mount namespace", "needs a git checkout")
"""What no installation can supply."""


def _fail_if_skipped(report):
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
        if reason.removeprefix("Skipped: ") not in EXCUSES:
            report.outcome, report.longrepr = "failed", f"this run allows no skip: {reason}"
            vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_ignore_collect(collection_path):
    ignored = yield
    if ignored and (collection_path.match("test_*.py") or any(collection_path.glob("test_*.py"))):
        pytest.fail(f"this run allows no skip, but {collection_path} is ignored", pytrace=False)
    return ignored
