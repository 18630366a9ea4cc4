"""A Flask service with the limits that most public APIs need.

gunicorn "examples.flask_app:create_app()" --workers 2
"""

from flask import Blueprint, Flask, abort, request

from examples.accounts import PLANS, plan_for, verify
from tidegate import LoginGuard, Rule, client_ip, header
from tidegate.web.flask import RateLimit, exempt, limit

rate_limit = RateLimit(
    rules=[
        Rule("address", "600/minute"),
        Rule("plan", plan_for, key=header("X-API-Key"), path="/api", cost={"/api/search": 5}),
        Rule("auth", "20/minute", path="/auth", algorithm="sliding-log"),
    ]
)
guard = LoginGuard("login")
api = Blueprint("api", __name__, url_prefix="/api")
auth = Blueprint("auth", __name__, url_prefix="/auth")


@api.before_request
def authenticate():
    if request.headers.get("X-API-Key") not in PLANS:
        abort(401)


@api.get("/items/<int:item_id>")
def item(item_id):
    return {"id": item_id}


@api.get("/search")
def search():
    return {"query": request.args.get("q", ""), "results": []}


@auth.post("/login")
def login():
    username, password = request.form["username"], request.form["password"]
    with guard.attempt(username, client_ip(request)) as attempt:
        if not verify(username, password):
            abort(401)
        attempt.succeeded()
    return {"user": username}


@auth.post("/signup")
@limit("3/hour sliding-log")
def signup():
    return {"ok": True}


@auth.post("/reset")
@limit("3/hour sliding-log")
def reset_password():
    return {"ok": True}


def create_app():
    app = Flask("shop")
    rate_limit.init_app(app)
    app.register_blueprint(api)
    app.register_blueprint(auth)

    @app.get("/health")
    @exempt
    def health():
        return {"ok": True}

    return app
