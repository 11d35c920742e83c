"""The pytest plugin in each rank of a shared job. It runs the cases that it is sent."""

import gc
from multiprocessing.connection import Client

import pytest


def pytest_addoption(parser):
    parser.addoption("--job", help="the name of this job's row")
    parser.addoption("--socket", help="where the cases come from")


def pytest_configure(config):
    config.option.tbstyle = "short"
    config.pluginmanager.register(Rank(config))


class Rank:
    """Takes the place of pytest's loop over the tests, and sends back each phase's report."""

    def __init__(self, config):
        self._config = config

    def pytest_runtestloop(self, session):
        import kvstore_hvd

        if session.testsfailed:
            raise pytest.UsageError("This rank could not collect the cases.")
        items = {item.nodeid: item for item in session.items}
        gc.freeze()  # or each full collection would walk all the modules and cases
        with Client(self._config.getoption("socket")) as self._connection:
            self._connection.send(kvstore_hvd.create().rank)
            for case in iter(self._connection.recv, None):
                self._config.hook.pytest_runtest_protocol(item=items[case], nextitem=None)
        session.testsfailed = 0  # they are reported, and the status is for the exit alone
        return True

    def pytest_collectreport(self, report):
        if report.failed:
            print(report.longreprtext, flush=True)

    def pytest_runtest_logreport(self, report):
        hook = self._config.hook
        self._connection.send(
            hook.pytest_report_to_serializable(config=self._config, report=report)
        )
