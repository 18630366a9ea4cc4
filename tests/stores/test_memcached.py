import pytest

from tests.support.memcached import Memcached
from tidegate.testing.contract import StoreContract


@pytest.fixture(scope="module")
def server():
    with Memcached() as running:
        yield running


class TestContract(StoreContract):
    @pytest.fixture
    def store_url(self, server):
        return server.url
