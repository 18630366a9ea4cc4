from django.contrib.auth import authenticate
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from examples.accounts import PLANS
from tidegate.web.django import limit


def api_response(request, data):
    if request.headers.get("X-API-Key") not in PLANS:
        return JsonResponse({"error": "unknown API key"}, status=401)
    return JsonResponse(data)


def health(request):
    return JsonResponse({"ok": True})


def item(request, item_id):
    return api_response(request, {"id": item_id})


def search(request):
    return api_response(request, {"query": request.GET.get("q", ""), "results": []})


@require_POST
def login(request):
    # Guarded by the first of the AUTHENTICATION_BACKENDS.
    username, password = request.POST.get("username", ""), request.POST.get("password", "")
    if authenticate(request, username=username, password=password) is None:
        return JsonResponse({"error": "wrong username or password"}, status=401)
    return JsonResponse({"user": username})


@require_POST
@limit("3/hour sliding-log")
def signup(request):
    return JsonResponse({"ok": True})


@require_POST
@limit("3/hour sliding-log")
def reset_password(request):
    return JsonResponse({"ok": True})


urlpatterns = [
    path("health", health),
    path("api/items/<int:item_id>", item),
    path("api/search", search),
    path("auth/login", login),
    path("auth/signup", signup),
    path("auth/reset", reset_password),
]
