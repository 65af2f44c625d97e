"""The web app: static pages that call the HTTP API, and the document rendering route."""

from corpuscle.serve.web.routes import add_web_app

__all__ = ["add_web_app"]
