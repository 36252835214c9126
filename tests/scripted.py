"""A loopback server that speaks the Messages API from a script, and holds requests to the API's rules."""

import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from justgoal_kernels.agent.authoring.model import PROBE

KEY = "key-for-the-scripted-server"
MODEL = "scripted-model-1"
_ids = itertools.count()


def text(words):
    return {"type": "text", "text": ""}, [{"type": "text_delta", "text": words}]


def thinking(signature):
    deltas = [{"type": "thinking_delta", "thinking": "Let me see."}]
    deltas += [{"type": "signature_delta", "signature": signature}] * bool(signature)
    return {"type": "thinking", "thinking": "", "signature": ""}, deltas


def call(name, raw=None, **arguments):
    data = json.dumps(arguments) if raw is None else raw
    pieces = [{"type": "input_json_delta", "partial_json": data[at : at + 400]} for at in range(0, len(data), 400)]
    return {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": {}}, pieces


def reply(*blocks, stop=None, details=None, tokens=100, model=MODEL):
    """The events of one streamed reply, which costs `tokens` of input and 10 of output."""
    usage = {"input_tokens": tokens - 60, "cache_read_input_tokens": 60, "output_tokens": 1}
    message = {"id": "msg", "type": "message", "role": "assistant", "model": model, "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = stop or ("tool_use" if any(block["type"] == "tool_use" for block, _ in blocks) else "end_turn")
    delta = {"stop_reason": stop, "stop_sequence": None, "stop_details": details}
    return [
        *events,
        {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]


def error(kind, message="It went wrong.", **details):
    """An event, or with a status before it in a tuple, a whole response."""
    return {"type": "error", "error": {"type": kind, "message": message, **({"details": details} if details else {})}}


DROP, PINGS = "drop the connection", "send pings for a while, then nothing"


def _objection(messages):
    if messages[0]["role"] != "user" or not all(message["content"] for message in messages):
        return "a conversation starts with the user, and has no empty message"
    for before, message in zip([{"content": []}, *messages], [*messages, {"content": []}], strict=True):
        calls = [block["id"] for block in before["content"] if block["type"] == "tool_use"]
        results = [block.get("tool_use_id") for block in message["content"]]
        if results[: len(calls)] != calls or any(results[len(calls) :]):
            return "each tool_use needs its tool_result at the start of the next message"
        if any(block.get("text") == "" or block.get("signature") == "" for block in message["content"]):
            return "text and signatures may not be empty"
        if message["content"] and message["content"][-1]["type"] in ("thinking", "redacted_thinking"):
            return "The final block in an assistant message cannot be `thinking`."
    return None


def _is_probe(request):
    return request["messages"][0]["content"][0].get("text") == PROBE


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _send(self, event):
        data = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _answer(self, request):
        if self.path != "/v1/messages" or KEY not in str(self.headers):
            return 401, error("authentication_error", "invalid key")
        if objection := _objection(request["messages"]):
            return 400, error("invalid_request_error", objection)
        script = self.server.on_probe if _is_probe(request) else self.server.script
        if callable(script):
            return script(request)
        return script.pop(0) if script else (400, error("invalid_request_error", "the script has ended"))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        (self.server.probes if _is_probe(request) else self.server.requests).append(request)
        answer, self.close_connection = self._answer(request), True
        status, body, *headers = answer if isinstance(answer, tuple) else (200, None)
        self.send_response(status)
        kind = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        for name, value in ({"content-type": "application/json", **dict(headers)} if body else kind).items():
            self.send_header(name, value)
        self.send_header("connection", "close")
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())
            return
        for event in answer:
            if event == DROP:
                return
            if event == PINGS:
                for _ in range(5):
                    self._send({"type": "ping"})
                    time.sleep(0.5)
                self.rfile.read()
            self._send(event)
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    """`script` is a list of answers, or a function from a request to its answer. `on_probe` is that for probes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.url = [], [], f"http://127.0.0.1:{self.server_port}"
        self.on_probe, self.probes = in_turn(reply(text("OK"))), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def results(self):
        """What the tools answered, in the last request's conversation."""
        blocks = [block for message in self.requests[-1]["messages"] for block in message["content"]]
        return [block["content"] for block in blocks if block["type"] == "tool_result"]


def in_turn(*replies):
    """A script for any number of conversations: each gets these replies in order, and then the last one again."""
    return lambda request: replies[min(len(request["messages"]) // 2, len(replies) - 1)]
