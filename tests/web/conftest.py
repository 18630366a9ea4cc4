from functools import partial

import pytest

from tests.web.sites import Site


@pytest.fixture(params=["asgi", "wsgi"])
def site(request):
    """Makes an app behind each of the two middlewares in turn."""
    return partial(Site, request.param)
