import pytest

from tidegate.testing.contract import StoreContract


class TestLocal(StoreContract):
    @pytest.fixture
    def store_url(self, tmp_path):
        return f"local://{tmp_path}/store"
