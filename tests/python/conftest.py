import pytest
from jobs import Launcher

import blockmap
from blockmap._job.session import Session


@pytest.fixture(autouse=True)
def no_job_is_left(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))  # A job with a table saves there.
    yield
    if Session.current is not None:
        Session.current.abort("the test is over")
    blockmap.configure()


@pytest.fixture
def launcher(tmp_path):
    return Launcher(tmp_path)
