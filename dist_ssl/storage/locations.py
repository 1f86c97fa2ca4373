"""Paths and URLs."""

from urllib.parse import urlsplit


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_query(location: str) -> str:
    return location.partition("?")[0] if is_http(location) else location


def query_of(location: str) -> str:
    """The query of an HTTP URL with its `?`, or else an empty text."""
    return location[len(without_query(location)) :]


def file_name(location: str) -> str:
    return without_query(location).rpartition("/")[2]


def parent_of(location: str) -> str:
    return without_query(location).rpartition("/")[0]


def beside(location: str, name: str) -> str:
    """The location of another file in the same folder. A URL's query, such as a token, is kept."""
    query = urlsplit(location).query if is_http(location) else ""
    return f"{parent_of(location)}/{name}" + (f"?{query}" if query else "")
