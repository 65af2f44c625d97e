"""Serves the web app's static files, and documents as HTML."""

import hashlib
import os
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from corpuscle.serve.auth.authenticator import AuthenticatedCaller
from corpuscle.serve.web.document_rendering import RenderedDocument, RenderRequest, render_document

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types document"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_IMMUTABLE_CACHE_CONTROL = "max-age=31536000, immutable"


def _compute_asset_version() -> str:
    """Hash the static files. The hash is in their URLs, so browsers cache them and never mix versions."""
    files = sorted(path for path in _STATIC_DIRECTORY.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def _build_index_page(asset_version: str) -> str:
    """Return index.html with a preload link per module, which avoids a round trip per level of imports."""
    modules = (path.relative_to(_STATIC_DIRECTORY).as_posix() for path in sorted(_STATIC_DIRECTORY.rglob("*.js")))
    links = "".join(f'<link rel="modulepreload" href="static/{module}">' for module in modules)
    page = (_STATIC_DIRECTORY / "index.html").read_text().replace("</head>", f"{links}</head>")
    return page.replace('"static/', f'"static/{asset_version}/')


class _ImmutableStaticFiles(StaticFiles):
    def file_response(self, full_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(full_path, *args, **kwargs)
        response.headers.update({**_HEADERS, "Cache-Control": _IMMUTABLE_CACHE_CONTROL})
        return response


def add_web_app(api: FastAPI) -> None:
    """Add the web app's routes. The static files contain no corpus data and need no token."""

    @api.post("/v1/render", name="render")
    def handle_render(body: RenderRequest, caller: AuthenticatedCaller) -> RenderedDocument:
        """Render part of a document as HTML, without scripts or external resources."""
        view = caller.get_view(body.snapshot)
        rendered = render_document(view, body)
        view.record_audit_event("read", {"path": body.path}, rendered)
        return rendered

    asset_version = _compute_asset_version()
    page = _build_index_page(asset_version)

    @api.get("/", include_in_schema=False, name="index")
    async def get_index_page() -> HTMLResponse:
        return HTMLResponse(page, headers=_HEADERS)

    api.mount(f"/static/{asset_version}", _ImmutableStaticFiles(directory=_STATIC_DIRECTORY))
