import pytest

from tests.support.postgresql import PostgreSQL
from tidegate.testing.contract import StoreContract


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as running:
        yield running


class TestContract(StoreContract):
    @pytest.fixture
    def store_url(self, server):
        return server.url
