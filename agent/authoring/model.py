"""One request to a server that speaks the Messages API. The SDK is imported at first use: a GPU node may lack it."""

import contextlib
import importlib.util
import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from justgoal_kernels.runtime.errors import UsageError

from . import api
from .budget import Budget
from .transcript import Block, Message

DEFAULT = "claude-opus-5-6"
EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
WAITS = (1, 2, 4, 8, 16, 32, 60, 60, 60)  # seconds before each retry
_IDLE_SECONDS = 300
_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/\S*)?", re.IGNORECASE)
_USAGE = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
PROBE = "Reply with OK."
PROBE_RETRIES = 2


class CannotContinue(Exception):
    """The server will not take this conversation, though it may take a new one."""


class _Broken(Exception):
    """A reply that cannot be used, though another try may give one."""


class Reply(NamedTuple):
    content: list[Block]
    stop_reason: str
    stop_details: dict[str, Any] | None
    model: str
    usage: dict[str, int]


@dataclass(frozen=True)
class Model:
    name: str
    base_url: str | None
    effort: str
    context: int  # tokens
    key: str = field(repr=False)
    thinking: str | None = None  # its type in a request, which `checked` settles

    def connect(self, retries: int) -> Any:
        import anthropic

        return anthropic.Anthropic(api_key=self.key, base_url=self.base_url, max_retries=retries)

    def request(self, messages: Sequence[Message], tools: Sequence[Block]) -> dict[str, Any]:
        request: dict[str, Any] = {"model": self.name, "messages": api.sendable(messages)}
        if tools:
            request["tools"] = tools
        request["cache_control"] = {"type": "ephemeral", "ttl": "1h"}  # one run of the gate can outlast five minutes
        if self.thinking:
            request["thinking"] = {"type": self.thinking}
        if self.effort != "none":
            request["output_config"] = {"effort": self.effort}
        return request


def configure(name: str, base_url: str | None, effort: str, context: int) -> Model:
    base_url = base_url or os.environ.get("ANTHROPIC_BASE_URL") or None
    if base_url and not _URL.fullmatch(base_url):
        raise UsageError(f"the base URL must look like http://HOST:PORT, not {base_url!r}")
    key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
    if not (key or base_url):
        raise UsageError(
            "ANTHROPIC_API_KEY is not set; set it, or name another server or agent with --base-url or --command"
        )
    if not (key.isascii() and key.isprintable()):
        raise UsageError("ANTHROPIC_API_KEY holds a character that no key has; copy it again")
    if importlib.util.find_spec("anthropic") is None:
        raise UsageError("the model loop needs the `agent` extra; run `pip install '.[agent]'` in a checkout")
    # The SDK adds /v1 itself, and wants a key even for a server that has none.
    return Model(name, base_url and base_url.rstrip("/").removesuffix("/v1"), effort, context, key or "none")


def probe(model: Model, tools: Sequence[Block]) -> None:
    """Sends a tiny request with the model's settings. Raises for a fault that will not pass, such as a bad key."""
    import anthropic
    import httpx2

    request = model.request([{"role": "user", "content": [{"type": "text", "text": PROBE}]}], tools)
    with model.connect(PROBE_RETRIES) as sdk:
        try:
            with sdk.messages.create(**request, stream=True, max_tokens=16, timeout=_IDLE_SECONDS) as stream:
                list(stream)
        except anthropic.APIStatusError as error:
            if not api.will_pass(error):
                raise api.refusal(error, model.name) from None
        except (anthropic.APIError, httpx2.HTTPError, ValueError) as error:
            raise UsageError(f"{sdk.base_url} gave no usable answer: {error.__cause__ or error}") from None


def checked(model: Model, tools: Sequence[Block]) -> Model:
    """The model, with settings that its server has accepted."""
    if model.effort != "none":
        probe(model := replace(model, thinking="adaptive"), tools)
        return model
    # Current models think unless they are told not to. They differ in the word for it, and some always think.
    for thinking in ("disabled", "between_tools", "adaptive"):
        try:
            probe(model := replace(model, thinking=thinking), tools)
        except api.InvalidRequest:
            continue
        if thinking == "adaptive":
            raise UsageError(f"{model.name} cannot turn thinking off, so --effort none is not for it; use --effort low")
        return model
    probe(model := replace(model, thinking=None), tools)  # a server that knows nothing of thinking
    return model


def _usage(message: Any) -> dict[str, int]:
    return {name: getattr(message.usage, name, None) or 0 for name in _USAGE}


def _hang_up(response: Any) -> None:
    """Wakes a blocked read, which closing the stream would not. The read timeout starts anew with every ping."""
    with contextlib.suppress(OSError):
        response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)


class Client:
    def __init__(self, model: Model, budget: Budget, log: Callable[[str], None]) -> None:
        self.model, self._budget, self._log = model, budget, log
        # The SDK retries only until a stream opens, and knows no deadline, so all retrying is done here.
        self._sdk = model.connect(retries=0)

    def close(self) -> None:
        self._sdk.close()

    def _stream(self, request: dict[str, Any]) -> Reply:
        left, message, complete = self._budget.left(), None, False
        seconds, shown = max(left.seconds, 0.001), time.monotonic()
        most = int(max(min(self.model.context // 4, 64_000, left.tokens), 1))
        with self._sdk.messages.stream(**request, max_tokens=most, timeout=min(seconds, _IDLE_SECONDS)) as stream:
            timer = threading.Timer(min(seconds, 86_400), _hang_up, [stream.response])
            timer.start()
            try:
                for event in stream:
                    if message is None and event.type != "message_start":
                        raise _Broken(f"a malformed reply: it starts with {event.type}")
                    message, complete = stream.current_message_snapshot, event.type == "message_stop"
                    self._budget.tick()
                    if time.monotonic() - shown > 60:
                        shown = time.monotonic()
                        self._log(f"{self._budget.spent}: the model is still writing")
            except (ValueError, IndexError) as error:  # bad JSON, or events in disorder
                raise _Broken(f"a malformed reply: {str(error)[:200]}") from error
            finally:
                timer.cancel()
                if message:  # a broken reply is paid for too
                    self._budget.charge(tokens=sum(_usage(message).values()))
        if not (message and complete and message.stop_reason):
            raise _Broken("the stream ended early")
        if message.stop_reason == "schema_enforcement_failed":
            raise _Broken("the reply did not match a tool's schema")
        content = [block.model_dump(exclude_none=True, exclude_unset=True) for block in message.content]
        details = message.stop_details.to_dict() if message.stop_details else None
        return Reply(*api.well_formed([content, message.stop_reason, details, str(message.model), _usage(message)]))

    def _diagnose(self, error: Any, request: dict[str, Any]) -> tuple[str, float]:
        """The cause of an HTTP error and the seconds to wait, if another try can help."""
        cause = api.cause_of(error)
        if api.is_too_long(error):
            raise CannotContinue(f"it does not fit the context window: {cause}")
        if not api.will_pass(error):
            refusal = api.refusal(error, self.model.name)
            if not isinstance(refusal, api.InvalidRequest):
                raise refusal
            probe(self.model, request.get("tools", []))  # if this passes, the fault is in the conversation
            raise CannotContinue(str(refusal))
        wait = error.response.headers.get("retry-after", "")
        return cause, float(wait) if wait.replace(".", "", 1).isdecimal() else 0

    def ask(self, messages: Sequence[Message], tools: Sequence[Block], may_call: bool = True) -> Reply | None:
        """None if the budget ran out first."""
        import anthropic
        import httpx2

        request = self.model.request(messages, tools)
        if not may_call:
            request["tool_choice"] = {"type": "none"}
        for wait in (*WAITS, None):
            try:
                return self._stream(request)
            except anthropic.APIStatusError as error:
                cause, asked = self._diagnose(error, request)
            except (anthropic.APIError, httpx2.HTTPError, _Broken) as error:
                cause, asked = str(error) if isinstance(error, _Broken) else str(error.__cause__ or error), 0
            if wait is not None and not self._budget.reached():
                seconds = max(min(max(asked, wait * random.uniform(0.75, 1.25)), self._budget.left().seconds), 0)
                self._log(f"trying again in {seconds:.0f} s: {cause}")
                time.sleep(seconds)
            if self._budget.reached():
                return None
        raise UsageError(f"{self._sdk.base_url} failed {len(WAITS) + 1} times in a row: {cause}")
