import pytest

from tidegate.testing.contract import StoreContract


class TestMemory(StoreContract):
    @pytest.fixture
    def store_url(self):
        return "memory://"
