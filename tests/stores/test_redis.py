"""The store contract on each way of reaching Redis."""

import pytest

from tests.support.redis import RedisServer, cluster, sentinel_group
from tidegate.testing.contract import StoreContract


class TestOneServer(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def store_url(cls):
        with RedisServer() as server:
            yield server.url


class TestSentinel(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def store_url(cls):
        with sentinel_group() as (sentinel, _, _):
            yield sentinel.url


class TestCluster(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def store_url(cls):
        with cluster() as nodes:
            yield nodes[0].url
