"""Sorts the errors of disks and services by their cause, which decides whether to try again."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dist_ssl.errors import UserError

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# How S3, Google, the Hugging Face hub and Azure say that credentials have expired.
_EXPIRY = re.compile(
    r"ExpiredToken|TokenRefreshRequired|(has|is|been|token) expired|Reauthentication is needed"
    r"|not valid in the specified time frame",
    re.I,
)
_CREDENTIAL_ERRORS = re.compile(r"(No|Partial)CredentialsError|ProfileNotFound|SSOTokenLoadError")
# These errors of S3 pass, though they have the status of a forbidden or an absent file.
_TRANSIENT_CODES = re.compile(
    r"\((RequestTimeout|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch|NoSuchUpload)\)"
)
# gcsfs gives these two statuses only as the start of a message, before a colon.
_STATUS_WORDS = {"Forbidden": 403, "Bad Request": 400}


class FileFault(Exception):
    """Something is wrong with a file. The message follows its name, as in `is not there`."""


class Absent(FileFault):
    """The file is not there."""


class Forbidden(FileFault):
    """We may not read the file. Some services also say so of a file that is not there."""

    WORDS = "may not be read"


class Expired(Exception):
    """The credentials have run out, which is no fault of any one file."""


class Transient(Exception):
    """Another try may succeed."""


class Stalled(Transient):
    """The server sends nothing, or next to nothing."""


class RateLimited(Transient):
    """`seconds` is how long the server asks us to wait, if it says."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__("too many requests (HTTP 429)")
        self.seconds = seconds


class HttpError(Exception):
    """An HTTP answer with an error status. Its body may echo a signature, so is never shown."""

    def __init__(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        super().__init__(headers.get("X-Error-Message", ""))
        self.status, self.body = status, body.decode(errors="replace")
        wait = re.search(r"\bt=(\d+)", headers.get("RateLimit", "")) or re.fullmatch(
            r"(\d+)", headers.get("Retry-After", "")
        )
        self.wait = float(wait[1]) if wait else None


@contextmanager
def as_user_error(location: str) -> Iterator[None]:
    """Report a FileFault to the user, with the name of the file."""
    try:
        yield
    except FileFault as fault:
        raise UserError(f"{location} {fault}.") from None


def classify(error: BaseException) -> FileFault | Expired | Transient:
    if isinstance(error, FileFault | Transient):
        return error
    chain = list(_causes(error))
    status = next(filter(None, map(_status, chain)), None)
    said = " ".join(str(error).split())[:300]
    detail = f"HTTP {status}: {said}".removesuffix(": ") if status else said
    if status == 429:
        return RateLimited(getattr(error, "wait", None))
    if any(_TRANSIENT_CODES.search(str(cause)) for cause in chain):
        return Transient(detail)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return Absent("is not there" + (f" (HTTP {status})" if status else ""))
    if isinstance(error, OSError) and error.errno in _NOT_THERE:
        return Absent(f"cannot be opened ({error.strerror})")
    refused = status in (400, 401, 403) or isinstance(error, PermissionError)
    from_boto = any(type(cause).__module__.startswith("botocore") for cause in chain)
    texts = (f"{cause} {getattr(cause, 'body', '')}" for cause in chain)
    if (refused or from_boto) and any(map(_EXPIRY.search, texts)):
        return Expired(detail)
    if refused or _CREDENTIAL_ERRORS.fullmatch(type(error).__name__):
        return Forbidden(f"{Forbidden.WORDS} ({detail})")
    if any(isinstance(cause, TimeoutError) or "Timeout" in type(cause).__name__ for cause in chain):
        return Stalled("the server stalled")
    return Transient(detail if status else f"{type(error).__name__} {said}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if type(error).__module__ == "aiohttp.http_exceptions":  # It gives a cut answer the code 400.
        return None
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status
    return _STATUS_WORDS.get(str(error).partition(":")[0])
