"""Removes credentials from text before it is printed, saved or sent."""

import re
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(https?://[^\s?'"]*)\?[^\s'"]*?(?=[,:.;)\]]*(?:[\s'"]|$))""", re.I)
_SECRET_SETTING = re.compile(
    r"\b(\w*(?:token|secret|password|signature|api_key)\w*=)[^\s&'\"]+", re.I
)


def redact_urls(text: str) -> str:
    """Drop `user:password@` and the query string from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def redact(text: str) -> str:
    """As `redact_urls`, and also hide values such as `token=...` outside a URL."""
    return _SECRET_SETTING.sub(r"\1***", redact_urls(text))


def redact_tree(value: Any) -> Any:
    """Apply `redact_urls` to every string of a JSON-like tree."""
    if isinstance(value, dict):
        return {key: redact_tree(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_tree(item) for item in value]
    return redact_urls(value) if isinstance(value, str) else value
