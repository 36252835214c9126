"""The rules of the Messages API: what it takes back in a conversation, and which of its errors will pass."""

import json
import re
from collections.abc import Sequence
from typing import Any

from justgoal_kernels.runtime.errors import UsageError

from .transcript import Message

_PASSING_ERRORS = (None, "overloaded_error", "api_error", "rate_limit_error", "timeout_error")
# No error code names this cause, and each server words it in its own way.
_TOO_LONG = re.compile(r"context.?(size|length|window|limit)|prompt is too long", re.IGNORECASE)


class InvalidRequest(UsageError):
    """The server objects to what a request holds. It says the same when an account has reached its own spend limit."""


def well_formed(value: Any) -> Any:
    """A JSON value that UTF-8 can encode. Surrogates that a stream split are joined, and lone ones replaced."""
    text = json.dumps(value, ensure_ascii=False)
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def sendable(messages: Sequence[Message]) -> list[Message]:
    """The API takes no blank text, no empty message, and no message that ends in thinking."""
    sent: list[Message] = []
    for message in well_formed(messages):
        blocks = [block for block in message["content"] if block["type"] != "text" or block["text"].strip()]
        while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.pop()
        if sent and sent[-1]["role"] == message["role"]:
            sent[-1]["content"] += blocks
        elif blocks:
            sent.append({"role": message["role"], "content": blocks})
    return sent


def cause_of(error: Any) -> str:
    """Like those below, it takes an `anthropic.APIStatusError`."""
    return " ".join(str(error.api_message or error.message).split())[:300]


def is_too_long(error: Any) -> bool:
    return error.status_code == 413 or (error.status_code != 429 and bool(_TOO_LONG.search(cause_of(error))))


def will_pass(error: Any) -> bool:
    """Whether another try can help."""
    if (error.error_code or "").endswith("spend_limit_reached"):
        return False
    if error.status_code == 200:  # an error in mid-stream comes with the stream's own status and headers
        return error.type in _PASSING_ERRORS
    if (advice := error.response.headers.get("x-should-retry")) in ("true", "false"):
        return bool(advice == "true")
    return error.status_code in (408, 409, 429) or error.status_code >= 500


def refusal(error: Any, model: str) -> UsageError:
    kind = InvalidRequest if error.status_code in (400, 422) else UsageError
    return kind(f"{error.request.url} refused the request for {model} ({error.status_code}): {cause_of(error)}")
