"""Processes that are started by hand without credentials keep to their own user."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from by_hand import Job

from blockmap._command import executable

OTHER = 65534
TRANSPORTS = ["--transport=auto", "--transport=tcp"]

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


@pytest.fixture(scope="module")
def public():
    """A folder that every user can enter, with a copy of the command."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        for program in ("blockmap", "blockmap-runtime"):
            shutil.copy(Path(executable()).resolve().with_name(program), name)
        yield Path(name)
    os.umask(umask)


@pytest.fixture(params=["127.0.0.1"])
def job(public, request):
    folder = Path(tempfile.mkdtemp(dir=public))
    folder.chmod(0o755)
    with Job(folder, host=request.param) as made:
        made.executable = public / "blockmap"
        yield made


def assert_fails_with(text, process):
    assert (process.wait(), text in process.log) == (1, True), process.log


@pytest.mark.parametrize("job", ["127.0.0.1", "localhost"], indirect=True)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("owner", "other"), [(0, OTHER), (OTHER, 0)])
def test_a_pserver_serves_only_its_own_user(job, transport, owner, other):
    pserver = job.pserver(transport, user=owner)
    assert pserver.logs("listening")
    for refused in (
        job.trainer(user=other),
        job.trainer("--insecure", user=other),
        job.start("status", "plan", user=other),
    ):
        assert_fails_with("it serves only the user who started it", refused)
    assert job.start("status", "plan", user=owner).wait() == 0
    assert job.trainer(user=owner).wait() == 0
    assert pserver.wait() == 0


def test_a_pserver_takes_no_plan_from_another_user(job):
    pserver = job.start("pserver", "--index=0", *job.layout)
    assert_fails_with("only the user who started it", job.trainer("--insecure", user=OTHER))
    assert "block map" not in pserver.log
    assert job.trainer().wait() == 0


@pytest.mark.parametrize("job", ["127.0.0.1", "localhost"], indirect=True)
@pytest.mark.parametrize("plan", [["plan"], []])
def test_a_trainer_gives_another_users_process_nothing(job, plan):
    theirs = job.start("pserver", *plan, "--index=0", *job.layout, "--insecure", user=OTHER)
    assert_fails_with("another user's process is at that port", job.trainer())
    assert "joined" not in theirs.log
    assert ("block map" in theirs.log) == bool(plan)


def test_insecure_lets_anyone_in(job):
    pserver = job.pserver("--insecure")
    assert pserver.logs("listening")
    assert job.start("status", "plan", user=OTHER).wait() == 0
    assert job.trainer("--insecure", user=OTHER).wait() == 0


def test_users_who_share_credentials_share_the_job(job):
    assert job.start("credentials", "job.pem").wait() == 0
    os.chown(job.folder / "job.pem", OTHER, -1)
    job.pserver("--credentials=job.pem")
    assert job.trainer("--credentials=job.pem", user=OTHER).wait() == 0
