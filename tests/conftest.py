import faulthandler
import os

import pytest

from tests.kit import signer
from tests.servers import running_stack

SERVER_FIXTURES = {"stack", "three_bookie_stack"}


def pytest_sessionstart():
    # The BookKeeper client's JVM needs its own SIGSEGV handler, which pytest would remove when it ends.
    faulthandler.disable()
    # Else gRPC restarts its threads from any thread that forks, and Slurm's tests fork inside another network.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.servers)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps every test, and the commands that it starts, away from the user's own HCRS home."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCRS_HOME", str(home))
        signer()  # It is kept, so the first call must not come from a test with a home of its own.
        yield home


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Kafka, ZooKeeper and one bookie, shared by all tests. Whoever stops a server starts it again."""
    with running_stack(tmp_path_factory.mktemp("stack")) as running:
        yield running


@pytest.fixture(scope="module")
def three_bookie_stack(tmp_path_factory):
    """A stack for one module's tests to break."""
    with running_stack(tmp_path_factory.mktemp("three-bookies"), bookies=3) as running:
        yield running
