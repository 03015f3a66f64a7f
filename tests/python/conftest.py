import pytest
from jobs import Launcher

import blockmap
from blockmap._job.session import Session


@pytest.fixture(autouse=True)
def no_job_is_left():
    yield
    if Session.current is not None:
        Session.current.abort("the test is over")
    blockmap.configure()


@pytest.fixture
def launcher(tmp_path):
    return Launcher(tmp_path)
