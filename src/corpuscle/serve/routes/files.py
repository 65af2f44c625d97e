"""Routes whose request or response body is a file."""

from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict
from starlette.concurrency import run_in_threadpool

from corpuscle.serve.auth.authenticator import AuthenticatedCaller
from corpuscle.utils.paths import get_base_name, normalize_path
from corpuscle.workspace.results import ChangeResult

BINARY_CONTENT: dict[str, Any] = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}

router = APIRouter()


class DownloadCall(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str
    snapshot: int | None = None


def build_attachment_response(data: bytes, name: str) -> Response:
    """Return a response that a browser saves as `name`, and never displays or executes."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    return Response(data, media_type="application/octet-stream", headers=headers)


@router.post("/upload", openapi_extra={"requestBody": BINARY_CONTENT}, name="upload")
async def upload_file(
    request: Request,
    caller: AuthenticatedCaller,
    path: str,
    version: Annotated[int | None, Query(description="To replace a file, its current version.")] = None,
) -> ChangeResult:
    """Store the request body as a file. The response is sent once the file is searchable."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "send the file's raw bytes as the body, as `curl --data-binary @FILE` does")
    return await run_in_threadpool(caller.corpus.upload, path, await request.body(), version, user=caller.user)


@router.post("/download", response_class=Response, responses={200: BINARY_CONTENT}, name="download")
def download_file(body: DownloadCall, caller: AuthenticatedCaller) -> Response:
    """Return the original bytes of a file or of a container's member."""
    data = caller.corpus.download(body.path, body.snapshot, user=caller.user)
    return build_attachment_response(data, get_base_name(normalize_path(body.path)))
