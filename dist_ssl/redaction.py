"""Removes credentials from all that is printed, saved or sent. Nothing else decides what is one."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import yaml

_HIDDEN = "***"
# A password may hold a slash, as AWS's do. `host:80/a@b` and `hf://set/name@main` hold none.
_USER_INFO = re.compile(r"(?<=://)(?:[^/?\s:@\[]*:(?!\d*[/?])[^/?\s@]*/[^?\s@]*@|[^/\s]*@)")
_PUNCTUATION = ",:.;)]}'\""
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?P<name>[\w-]{1,80})(?:=|['"]: ?(?=['"]))""")
_ASSIGNED = re.compile(r"""'[^'\n]*'|"[^"\n]*"|[^\s&]*[^\s&,:.;)\]}'"]""")
_SECRET_NAME = re.compile(
    r"secret|password|passwd|passphrase|credential|authorization|connection_string"
    r"|(?:token|signature|(?:api|access|account|auth|license|private|sas|wandb)_?key(?:_id)?"
    r"|(?:^|_)(?:auth|bearer|cookies?|jwt|pwd|sig))$"
)
# Transformers have tokens too, and need these arguments to be rebuilt.
_MODEL_TOKEN = re.compile(
    r"(?:^|_)(?:bos|class|cls|dist|distill|distillation|end|eos|global|image|mask|max|min|n|num"
    r"|output|pad|patch|per|pool|readout|reg|register|sep|special|start|summary|unk|use)_?token$"
)
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=\bBearer )[\w.~+/=-]{8,}")


def _is_secret(name: object, value: Any) -> bool:
    if value is None or isinstance(value, bool | float) or value in range(-1, 1000):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _MODEL_TOKEN.search(words)


def _bare(url: str) -> str:
    """In a bucket, a `?` with no `=` after it is a wildcard."""
    path, _, query = (url := _USER_INFO.sub("", url)).partition("?")
    return path if "=" in query or re.search("https?://", path, re.I) else url


def redact_urls(text: str) -> str:
    """Drop `user:password@` and the query string from every URL in `text`."""

    def in_prose(word: re.Match[str]) -> str:
        url = word[0].rstrip(_PUNCTUATION)
        return _bare(url) + word[0][len(url) :] if "://" in url else word[0]

    if re.fullmatch(r"[\w+.:-]+://\S*", text):
        return _bare(text)
    return re.sub(r"\S+", in_prose, text) if "://" in text else text


def redact(text: str) -> str:
    """As `redact_urls`, and also hide values such as `token=...` outside a URL."""
    text, parts, done = _SECRET_VALUE.sub(_HIDDEN, redact_urls(text)), [], 0
    for name in _ASSIGNMENT.finditer(text):
        if name.start() < done or not _is_secret(name["name"], ""):
            continue
        if value := _ASSIGNED.match(text, name.end()):
            parts += [text[done : value.start()], _HIDDEN]
            done = value.end()
    return "".join(parts) + text[done:]


def redact_tree(value: Any) -> Any:
    """A JSON-like tree without the keys that hold secrets, and with its texts redacted."""
    if isinstance(value, dict):
        return {key: redact_tree(item) for key, item in value.items() if not _is_secret(key, item)}
    if isinstance(value, list | tuple):
        return [redact_tree(item) for item in value]
    if not isinstance(value, str) or re.fullmatch(r"/[^?@]*", value):
        return value  # A local path must stay one that can be opened.
    return redact(_bare(value) if re.match(r"[\w+.:-]+://", value) else value)


def redact_arguments(argv: Sequence[str]) -> list[str]:
    """A command line, whose settings may nest: `model.args={hub: {token: abc}}`."""
    return list(map(_redact_argument, argv))


def _redact_argument(argument: str) -> str:
    key, equals, text = argument.partition("=")
    if not (equals and re.fullmatch(r"[\w.-]+", key)):
        return redact_tree(argument)
    if any(_is_secret(part, text) for part in key.split(".")):
        return f"{key}={_HIDDEN}"
    if text.lstrip().startswith(("{", "[", '"', "'")):
        with suppress(yaml.YAMLError):
            tree = yaml.load(text, yaml.BaseLoader)
            clean = redact_tree(tree)
            return argument if clean == tree else f"{key}={json.dumps(clean)}"
    return f"{key}={redact_tree(text)}"


def redact_values(text: str, arguments: dict[str, Any]) -> str:
    """For the errors of code that was given `arguments`, and may quote a secret with no name."""
    for secret in sorted(_secrets(arguments, named=False), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return redact(text)


def _secrets(value: Any, *, named: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, named=named or _is_secret(key, item))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, named=named)
    elif named and len(str(value)) > 3:
        yield str(value)
