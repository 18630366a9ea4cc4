import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync
from django.apps import apps
from django.contrib import admin
from django.contrib.auth import aauthenticate, authenticate, login, signals
from django.contrib.auth.backends import BaseBackend
from django.contrib.auth.forms import SetPasswordForm
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.test import Client, RequestFactory
from django.urls import path
from django.views.debug import ExceptionReporter
from rest_framework.authentication import BasicAuthentication
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.response import Response
from rest_framework.views import APIView

from tests.frameworks.layers import DJANGO_MIDDLEWARE, PEER, django_client
from tests.support.processes import wait_until
from tidegate import ConfigError, LoginGuard, control
from tidegate.web.django import guard_view, login_guard

GUARD = "tidegate.web.django.LoginGuardBackend"
MODEL = "django.contrib.auth.backends.ModelBackend"
MIDDLEWARE = [
    DJANGO_MIDDLEWARE,
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]


class Recording(BaseBackend):
    """Knows nobody. Notes each guess, and holds it until `proceed` is set."""

    seen = proceed = None

    def authenticate(self, request, **credentials):
        self.seen.append(credentials)
        assert self.proceed.wait(30)
        if credentials.get("password") == "deny":
            raise PermissionDenied
        if credentials.get("password") == "crash":
            raise RuntimeError


class Private(APIView):
    authentication_classes = (BasicAuthentication,)

    def get(self, request):
        return Response()


def own(request):
    return HttpResponse(status=200 if authenticate(request, **request.POST.dict()) else 401)


def no_request(request):
    return HttpResponse(status=200 if authenticate(**request.POST.dict()) else 401)


async def awaited(request):
    return HttpResponse(status=200 if await aauthenticate(request, **request.POST.dict()) else 401)


@pytest.fixture
def build(cleanup, users, tidegate_clock):
    Recording.seen, Recording.proceed = [], threading.Event()
    Recording.proceed.set()
    patterns = [
        path("admin/", admin.site.urls),
        path("basic", Private.as_view()),
        path("token", obtain_auth_token),
        *(path(view.__name__, view) for view in (own, no_request, awaited)),
    ]
    backends = [GUARD, f"{__name__}.Recording", MODEL]

    def build(is_async=False, **settings):
        defaults = {"MIDDLEWARE": MIDDLEWARE, "AUTHENTICATION_BACKENDS": backends}
        return django_client(patterns, cleanup, is_async, **defaults | settings)

    return build


def log_in(client, path, password, username="alice", **options):
    if path == "/basic":
        return client.get(path, auth=(username, password), **options)
    token = "t" * 32
    data = {"username": username, "password": password}
    headers = {"Cookie": f"csrftoken={token}", "X-CSRFToken": token} | options.pop("headers", {})
    return client.post(path, data=data, headers=headers, **options)


@pytest.mark.parametrize("is_async", [False, True], ids=["wsgi", "asgi"])
@pytest.mark.parametrize(
    ("path", "right", "wrong"),
    [
        ("/admin/login/", 302, 200),
        ("/basic", 200, 401),
        ("/token", 200, 400),
        ("/own", 200, 401),
        ("/no_request", 200, 401),
        ("/awaited", 200, 401),
    ],
)
def test_every_way_in_is_guarded(build, is_async, path, right, wrong):
    client = build(is_async)
    passwords = ["no"] * 4 + ["right"] + ["no"] * 5
    statuses = [log_in(client, path, password).status_code for password in passwords]
    assert statuses == [wrong] * 4 + [right] + [wrong] * 5
    refused = log_in(client, path, "right", "ALICE ")
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "3600")
    assert len(Recording.seen) == 10
    assert log_in(client, path, "right", peer="192.0.2.1").status_code == right
    login_guard().reset("alice")
    assert log_in(client, path, "right").status_code == right


def test_a_right_guess_among_wrong_ones_in_flight_is_refused_unseen(build):
    client = build(TIDEGATE={"login": {"max_wait": 0.05}})
    Recording.proceed.clear()
    with ThreadPoolExecutor(19) as pool:
        guesses = [pool.submit(log_in, client, "/own", "no") for _ in range(19)]
        wait_until(lambda: sum(guess.done() for guess in guesses) == 14, "the refusals")
        last = log_in(client, "/own", "right")
        Recording.proceed.set()
    assert (last.status_code, len(Recording.seen)) == (429, 5)


def test_an_unknown_user_gets_the_same_answers(build):
    client = build(TIDEGATE={"login": {"failures": "1/hour"}})

    def answers(username):
        both = [log_in(client, "/token", "no", username) for _ in range(2)]
        return [(each.status_code, dict(each.headers), each.text) for each in both]

    assert answers("alice") == answers("nobody")


def test_the_guard_uses_the_settings_proxies(build):
    client = build(TIDEGATE={"trusted_proxies": [PEER], "login": {"failures": "1/hour"}})
    log_in(client, "/own", "no", headers={"X-Forwarded-For": "192.0.2.1"})
    assert not login_guard().status("alice", "192.0.2.1").allowed
    assert login_guard().status("alice", PEER).allowed


@pytest.mark.parametrize(("password", "status"), [("deny", 401), ("crash", 500)])
def test_a_backend_that_raises_counts_as_a_failure(build, password, status):
    client = build(TIDEGATE={"login": {"failures": "1/hour"}})
    assert [log_in(client, "/own", password).status_code for _ in range(2)] == [status, 429]


def test_other_names_for_the_user_are_guarded_and_bare_tokens_are_not(build):
    client = build(TIDEGATE={"login": {"failures": "1/hour"}})
    for phone in "1", "2":
        assert client.statuses(2, "/own", "POST", data={"phone": phone, "password": "x"}) == [
            401,
            429,
        ]
    assert client.statuses(3, "/own", "POST", data={"token": "x"}) == [401] * 3


@pytest.mark.parametrize("call", [authenticate, async_to_sync(aauthenticate)])
def test_outside_a_request_a_refusal_is_a_failed_login(build, cleanup, call):
    build(TIDEGATE={"login": {"failures": "1/hour"}})
    failures = []
    signals.user_login_failed.connect(note := lambda **_: failures.append(1))
    cleanup.callback(signals.user_login_failed.disconnect, note)
    assert call(username="alice", password="right").username == "alice"
    assert call(username="alice", password="no") is None
    assert call(username="alice", password="right") is None
    assert (len(failures), len(Recording.seen)) == (2, 2)


def test_sessions_name_the_backend_that_knows_the_user(build, users):
    build()
    browser = Client()
    assert browser.login(username="alice", password="right")
    assert browser.session["_auth_user_backend"] == MODEL
    assert browser.get("/admin/").status_code == 200
    browser.force_login(users[1])
    assert browser.get("/admin/").status_code == 200


def test_switched_off(build):
    client = build(TIDEGATE={"enabled": False, "login": {"failures": "1/hour"}})
    assert [log_in(client, "/own", each).status_code for each in ("no", "right")] == [401, 200]


def test_login_after_sign_up_still_needs_no_backend_named(build, users, cleanup):
    build(AUTHENTICATION_BACKENDS=[GUARD, MODEL])
    apps.get_app_config("tidegate").ready()
    cleanup.callback(delattr, User, "backend")
    request = RequestFactory().get("/")
    request.session = SessionStore()
    login(request, User.objects.get(username="bob"))
    assert request.session["_auth_user_backend"] == MODEL


def test_the_password_stays_out_of_error_reports(build):
    build()
    request, password = RequestFactory().get("/"), "".join(["cr", "ash"])
    with pytest.raises(RuntimeError) as raised:
        authenticate(request, username="alice", password=password)
    report = ExceptionReporter(request, raised.type, raised.value, raised.tb)
    ours = [frame for frame in report.get_traceback_frames() if "web/django" in frame["filename"]]
    assert ours
    assert password not in repr([frame["vars"] for frame in ours])


def test_right_passwords_sent_at_once_all_pass(build):
    client = build()
    Recording.proceed.clear()
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(log_in, client, "/basic", "right") for _ in range(6)]
        wait_until(lambda: len(Recording.seen) == 5, "five guesses in flight")
        Recording.proceed.set()
    assert [reply.result().status_code for reply in replies] == [200] * 6


def test_a_locked_out_browser_gets_a_page(build):
    client = build(TIDEGATE={"login": {"failures": "1/hour"}})
    accept = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
    _, page = (log_in(client, "/admin/login/", "no", headers=accept) for _ in range(2))
    assert (page.status_code, page.headers["Content-Type"][:9]) == (429, "text/html")


class ByNickname(BaseBackend):
    def authenticate(self, request, username, password):
        return (
            User.objects.get(username="alice") if (username, password) == ("al", "right") else None
        )


@pytest.mark.parametrize("path", ["/own", "/awaited"])
def test_a_block_covers_a_name_that_only_a_backend_knows(build, path):
    client = build(AUTHENTICATION_BACKENDS=[GUARD, f"{__name__}.ByNickname"])
    assert log_in(client, path, "right", "al").status_code == 200
    login_guard().block("alice", "1h")
    assert log_in(client, path, "right", "al").status_code == 429


def test_a_login_to_a_lookalike_account_clears_nobody_elses_failures(build, cleanup):
    client = build()
    cleanup.callback(User.objects.create_user("ALICE", password="mine").delete)
    for _ in range(4):
        log_in(client, "/own", "no")
    assert log_in(client, "/own", "mine", "ALICE").status_code == 200
    assert [log_in(client, "/own", "no").status_code for _ in range(2)] == [401, 429]


def second_factor(request):
    return HttpResponse(status=302 if request.POST.get("code") == "123456" else 200)


async def async_second_factor(request):
    return second_factor(request)


@pytest.mark.parametrize("view", [second_factor, async_second_factor])
@pytest.mark.parametrize("middleware", [[DJANGO_MIDDLEWARE], []])
def test_a_second_factor_form_is_guarded_in_a_line(cleanup, tidegate_clock, view, middleware):
    guard = LoginGuard("code", failures="2/hour")
    guarded = guard_view(view, guard, username=lambda _: "alice", succeeded=302)
    client = django_client([path("code", guarded)], cleanup, False, MIDDLEWARE=middleware)
    codes = ["0", "123456", "0", "0", "123456"]
    statuses = [client.post("/code", data={"code": code}).status_code for code in codes]
    assert statuses == [200, 302, 200, 200, 429]
    assert client.get("/code").status_code == 200


def test_settings_pasted_from_django_axes_stop_the_start(build):
    build(AXES_FAILURE_LIMIT=3)
    with pytest.raises(ConfigError, match=r"AXES_FAILURE_LIMIT; docs/migrating\.md"):
        apps.get_app_config("tidegate").ready()


def test_a_new_password_ends_a_lockout_but_not_a_block_by_staff(build, users):
    def log_in():
        return client.post("/own", data={"username": "alice", "password": "right"}).status_code

    def reset_password():
        form = SetPasswordForm(users[0], {"new_password1": "right", "new_password2": "right"})
        assert form.is_valid()
        form.save()

    client = build()
    client.statuses(5, "/own", "POST", data={"username": "alice", "password": "wrong"})
    users[0].save()
    assert log_in() == 429
    reset_password()
    assert log_in() == 200
    login_guard().block("alice", "1h")
    reset_password()
    assert log_in() == 429


@pytest.mark.parametrize("typed", ["alice", "Alice"])
def test_a_new_password_ends_no_lockout_of_a_namesake(build, users, cleanup, typed):
    """A backend that ignores case may try a guess on both of them."""
    client, namesake = build(), User.objects.create_user("Alice")
    cleanup.callback(namesake.delete)
    client.statuses(5, "/own", "POST", data={"username": typed, "password": "wrong"})
    namesake.set_password("new")
    namesake.save()
    assert not login_guard().status("alice")


@pytest.mark.parametrize("is_async", [False, True], ids=["wsgi", "asgi"])
@pytest.mark.parametrize("path", ["/admin/login/", "/basic", "/no_request", "/awaited"])
def test_a_denied_user_gets_a_403(build, is_async, path):
    client = build(is_async)
    control.deny(key="alice")
    refused = log_in(client, path, "right", "ALICE")
    assert (refused.status_code, refused.headers.get("Retry-After")) == (403, None)


@pytest.mark.parametrize("succeeded", [302, 204])
def test_a_guard_that_has_seen_no_success_says_what_it_saw(cleanup, caplog, succeeded):
    guard = LoginGuard("code", failures="2/hour")
    guarded = guard_view(second_factor, guard, username=lambda _: "alice", succeeded=succeeded)
    client = django_client([path("code", guarded)], cleanup)
    statuses = [client.post("/code", data={"code": c}).status_code for c in ["123456", *"0000"]]
    assert statuses[-2:] == [429, 429]
    said = [line for line in caplog.messages if "succeeded=" in line]
    assert ["status 200 or 302" in line for line in said] == [True] * (succeeded == 204)
