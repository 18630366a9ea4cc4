"""The users and API keys of the example apps, in place of a database."""

import hmac

PASSWORDS = {"alice": "correct horse"}
PLANS = {"free-key": "20/hour", "pro-key": "1000/hour"}


def plan_for(request):
    return PLANS.get(request.headers.get("X-API-Key"), "5/hour")


def verify(username, password):
    known = PASSWORDS.get(username)
    return known is not None and hmac.compare_digest(known.encode(), password.encode())
