"""The pytest plugin that runs a case in its job's ranks, in place of this process."""

import time

import pytest

from harness.shared_job import JobError, SharedJob, name
from harness.table import Row


class Remote:
    """Keeps one job at a time, since even an idle one takes CPU time.

    Unless all ranks failed at the same line, they may be out of step after a failure, and the
    next case gets a new job.
    """

    def __init__(self):
        self._job = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not (row := Row.of(item)):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._phase(item, "setup", lambda: {})
        self._phase(item, "call", lambda: self._call(item, row))
        self._phase(item, "teardown", lambda: {} if Row.of(nextitem) == row else self._finish())
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        self._close()

    def _phase(self, item, when, action):
        start, fields = time.monotonic(), {"outcome": "passed", "longrepr": None}
        fields.update(action(), when=when, duration=time.monotonic() - start)
        report = pytest.TestReport(item.nodeid, item.location, {}, **fields)
        item.ihook.pytest_runtest_logreport(report=report)

    def _call(self, item, row):
        failures, verdict = {}, {}
        try:
            if not self._job:
                files = {one.path for one in item.session.items if Row.of(one) == row}
                self._job = SharedJob(row, item.config, sorted(files))
                self._job.connect()
            case = item.nodeid.rpartition("]")[0] + "]"  # xdist adds the name of its group
            for rank, report in self._job.run(case):
                if report.failed:
                    failures.setdefault(report.longreprtext, []).append(rank)
                elif report.skipped:
                    verdict = {"outcome": "skipped", "longrepr": report.longrepr}
                    if hasattr(report, "wasxfail"):
                        verdict["wasxfail"] = report.wasxfail
            errors = []
        except JobError as error:
            errors = [str(error)]
        output = self._job.processes.new_output()
        if errors or not self._job.in_step:
            self._close()
        if failures or errors:
            texts = [f"{name(ranks)} failed:\n{text}" for text, ranks in failures.items()]
            verdict = {"outcome": "failed", "longrepr": "\n\n".join([*texts, *errors])}
        return {**verdict, "sections": [("Captured stdout of the job", output)] * bool(output)}

    def _finish(self):
        try:
            if self._job:
                self._job.finish()
        except (JobError, TimeoutError) as error:
            return {"outcome": "failed", "longrepr": str(error)}
        finally:
            self._close()
        return {}

    def _close(self):
        if self._job:
            self._job.close()
        self._job = None
