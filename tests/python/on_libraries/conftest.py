import pytest


@pytest.fixture(autouse=True, scope="session")
def nothing_leaves_this_machine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield
