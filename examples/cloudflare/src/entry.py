"""An API in a Python Worker, limited by client address across all of Cloudflare's locations."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from workers import asgi

from tidegate import Rule, client_ip
from tidegate.web.asgi import RateLimitMiddleware


async def hello(request):
    return JSONResponse({"hello": client_ip(request)})


async def export(request):
    return JSONResponse({"export": "started"}, status_code=202)


app = Starlette(routes=[Route("/", hello), Route("/export", export, methods=["POST"])])
app.add_middleware(
    RateLimitMiddleware,
    rules=[
        Rule("address", "100/hour"),
        Rule("export", "3/hour", path="/export", methods=["POST"]),
    ],
    store="cloudflare+binding://RECORDS",
    # Cloudflare is the one proxy in front of a Worker, and sets this header itself.
    trusted_proxies=1,
    proxy_header="CF-Connecting-IP",
)

Default = asgi.entrypoint(app)
