"""Paths and URLs."""

from urllib.parse import urlsplit


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_query(location: str) -> str:
    return location.partition("?")[0] if is_http(location) else location


def parent_of(location: str) -> str:
    return without_query(location).rpartition("/")[0]


def beside(location: str, name: str) -> str:
    """A file in the same folder, reached with the same token."""
    query = urlsplit(location).query if is_http(location) else ""
    return f"{parent_of(location)}/{name}" + (f"?{query}" if query else "")
