"""A Django service with the limits that most public APIs need.

export DJANGO_SETTINGS_MODULE=examples.django_app.settings
python -m django migrate && python -m django createsuperuser
gunicorn "django.core.wsgi:get_wsgi_application()" --workers 2
"""

from examples.accounts import plan_for
from tidegate import Rule, header

TIDEGATE = {
    "rules": [
        Rule("address", "600/minute", cost={"/health": 0}),
        Rule("plan", plan_for, key=header("X-API-Key"), path="/api", cost={"/api/search": 5}),
        Rule("auth", "20/minute", path="/auth", algorithm="sliding-log"),
    ],
}
MIDDLEWARE = ["tidegate.web.django.RateLimitMiddleware"]
AUTHENTICATION_BACKENDS = [
    "tidegate.web.django.LoginGuardBackend",
    "django.contrib.auth.backends.ModelBackend",
]
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "tidegate.web.django"]

ROOT_URLCONF = "examples.django_app.urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "example.sqlite3"}}
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
SECRET_KEY = "only for this example"  # noqa: S105
