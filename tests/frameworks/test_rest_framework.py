import pytest
from django.urls import path
from rest_framework.authentication import BasicAuthentication
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from tests.frameworks.layers import PEER, django_client
from tests.support.processes import free_port
from tidegate import ConfigError, Limiter
from tidegate.web.django import find_limits, limit
from tidegate.web.django.rest import RateLimitThrottle, throttle

pytestmark = pytest.mark.usefixtures("tidegate_clock", "users")
ALICE, BOB = ("alice", "right"), ("bob", "right")


class Api(APIView):
    authentication_classes = (BasicAuthentication,)
    throttle_classes = (RateLimitThrottle,)
    throttle_scope = None

    def get(self, request):
        return Response({})


def with_rates(cleanup, patterns, **rates):
    return django_client(patterns, cleanup, REST_FRAMEWORK={"DEFAULT_THROTTLE_RATES": rates})


def test_anon_and_user_rates_cover_all_views_together(cleanup):
    client = with_rates(cleanup, [path(p, Api.as_view()) for p in "ab"], anon="1/min", user="2/min")
    assert client.statuses(1, "/a") + client.statuses(1, "/b") == [200, 429]
    assert client.statuses(2, "/a", auth=ALICE) == [200, 200]
    assert client.get("/b", auth=ALICE, peer="192.0.2.1").status_code == 429
    assert client.get("/b", auth=BOB).headers["RateLimit-Remaining"] == "1"
    assert [found.name for found in find_limits()] == ["anon", "user"]


def test_forwarding_headers_are_not_believed(cleanup):
    client = with_rates(cleanup, [path("", Api.as_view())], anon="1/min")
    answers = [client.get(headers={"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2)]
    assert [answer.status_code for answer in answers] == [200, 429]


def test_scopes(cleanup):
    scopes = {"a": "uploads", "b": "uploads", "c": "open"}
    patterns = [path(url, Api.as_view(throttle_scope=scope)) for url, scope in scopes.items()]
    client = with_rates(cleanup, patterns, uploads="1/day", open=None)
    assert [client.get(f"/{url}").status_code for url in "abcc"] == [200, 429, 200, 200]
    assert not Limiter("uploads", "1/day").peek(PEER)


@pytest.mark.parametrize(("scope", "rates"), [("typo", {"user": "1/min"}), (None, {})])
def test_a_missing_rate_is_an_error(cleanup, scope, rates):
    with_rates(cleanup, [path("", Api.as_view(throttle_scope=scope))], **rates)
    with pytest.raises(ConfigError, match="DEFAULT_THROTTLE_RATES"):
        find_limits()


def test_a_refusal_has_rest_frameworks_own_body(cleanup):
    client = django_client([path("", Api.as_view(throttle_classes=[throttle("1/min")]))], cleanup)
    assert client.statuses(1, auth=ALICE) + client.statuses(1, auth=BOB) == [200, 200]
    refused = client.get(auth=ALICE)
    assert refused.json() == {"detail": "Request was throttled. Expected available in 60 seconds."}
    assert refused.headers["Cache-Control"] == "no-store"


def test_a_store_outage_under_deny_is_a_503(cleanup):
    view = Api.as_view(throttle_classes=[throttle("1/min", on_outage="deny")])
    setting = {"store": f"redis://127.0.0.1:{free_port()}"}
    assert django_client([path("", view)], cleanup, TIDEGATE=setting).statuses(1) == [503]


def test_a_format_suffix_is_the_same_route_and_actions_take_the_decorator(cleanup):
    class Items(ViewSet):
        authentication_classes = (BasicAuthentication,)
        throttle_classes = (throttle("3/min"),)

        def list(self, request, format=None):
            return Response([])

        @limit("1/min", key=lambda request: request.user.pk)
        def retrieve(self, request, pk, format=None):
            return Response({})

    router = DefaultRouter()
    router.register("items", Items, basename="item")
    client = django_client(router.urls, cleanup)
    assert client.statuses(2, "/items/") + client.statuses(2, "/items.json") == [200, 200, 200, 429]
    assert client.statuses(2, "/items/1/", auth=ALICE) == [200, 429]
    assert client.statuses(1, "/items/2/", auth=BOB) == [200]
