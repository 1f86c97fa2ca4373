"""A checksum that ties cached bytes to their key, so that damage is found before they are used."""

import zlib


def seal(content: bytes, key: str) -> bytes:
    return content + zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)


def unseal(sealed: bytes, key: str) -> bytes | None:
    """The content, or None if it is damaged or was sealed under another key."""
    content = sealed[:-4]
    return content if seal(content, key) == sealed else None
