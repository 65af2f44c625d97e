"""Converts exceptions to HTTP status codes and JSON error messages."""

import logging

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from corpuscle.models.chat.protocol import ModelServerTimeoutError
from corpuscle.schemas.errors import BadRequestError, ConflictError, CorpuscleError, ForbiddenError, NotFoundError
from corpuscle.schemas.results import Result

_logger = logging.getLogger(__name__)

_STATUS_CODES = {NotFoundError: 404, ForbiddenError: 403, ConflictError: 409, BadRequestError: 400}


class ErrorResponse(Result):
    error: str


def describe_error(error: Exception, is_admin: bool) -> tuple[int, str]:
    """Return the status code and message for `error`, and log it if it is a server-side failure."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        messages = (f"{'.'.join(map(str, detail['loc'][1:])) or 'body'}: {detail['msg']}" for detail in error.errors())
        return 422, "; ".join(messages)
    if status := next((status for error_type, status in _STATUS_CODES.items() if isinstance(error, error_type)), None):
        return status, str(error)
    if isinstance(error, CorpuscleError):
        _logger.warning("%s", error)
        if is_admin:  # the message may name the bucket, object keys or the model server
            return 503, str(error)
        if isinstance(error, ModelServerTimeoutError):
            return 503, "the model server is not answering; try again, or tell an admin"
        return 503, "storage, a worker or the model is unavailable; try again, or tell an admin"
    _logger.error("a request failed", exc_info=error)
    return 500, "internal server error; see the server's log for the cause"


def build_error_response(error: Exception, is_admin: bool = False) -> JSONResponse:
    """Return `error` as a JSON response."""
    status, message = describe_error(error, is_admin)
    return JSONResponse({"error": message}, status, error.headers if isinstance(error, HTTPException) else None)
