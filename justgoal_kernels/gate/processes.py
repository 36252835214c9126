"""Child processes that may crash or hang without taking the gate along. They answer in JSON, never in pickles."""

import contextlib
import json
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from . import Rejection

START_SECONDS = 300


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def _end_with_parent() -> None:
    """A kernel that hangs would otherwise keep the GPU after a kill of the process that was to time it out."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.setsid()  # so that a kill reaches the compilers that it starts
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe.send_bytes(b"{}")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args = pipe.recv()
            try:
                answer = {"value": function(*args)}
            except Rejection as rejection:
                answer = {"error": str(rejection)}
            except BaseException as error:
                # After a CUDA error the process is of no further use.
                answer = {"error": _describe(error), "fatal": True}
            pipe.send_bytes(json.dumps(answer).encode())


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}: {error}"
    while error.__cause__ is not None:
        error = error.__cause__
        text += f"\n{error}"
    return text if len(text) <= 1500 else f"{text[:500]} [...] {text[-1000:]}"


class Child:
    """Runs functions in another process, and starts a new one after a crash or a timeout.

    A `gpu` child is a fresh interpreter. The others fork from a server that has torch and Triton loaded.
    """

    def __init__(self, gpu: bool = False) -> None:
        self._context: Any = multiprocessing.get_context("spawn" if gpu else "forkserver")
        if not gpu:
            self._context.set_forkserver_preload([f"{__package__}.preload"])
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        self._process = self._context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        self._ready = False
        theirs.close()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(0.3)  # time for an idle child to release its semaphores
        if self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()

    def _receive(self, timeout: float) -> Any:
        try:
            if self._pipe.poll(timeout):
                return json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(5)
            return {"error": f"the process crashed, with exit code {self._process.exitcode}", "fatal": True}
        return {"error": f"timed out after {timeout:g} s", "fatal": True}

    def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        """The function's value. Any failure is a `Rejection`."""
        if self._pipe.closed:
            self._start()
        answer = {} if self._ready else self._receive(START_SECONDS)
        if "error" not in answer:
            self._ready = True
            with contextlib.suppress(ConnectionError):
                self._pipe.send((function, args))
            answer = self._receive(timeout)
        if answer.get("fatal"):
            self.close()
        if "error" in answer:
            raise Rejection(answer["error"])
        return answer["value"]


def in_parallel(function: Callable[..., Any], jobs: Sequence[Sequence[Any]], workers: int, timeout: float) -> list[Any]:
    """Each job's value or `Rejection`, from a process of its own."""

    def run(args: Sequence[Any]) -> Any:
        with contextlib.closing(Child()) as child:
            try:
                return child.call(function, *args, timeout=timeout)
            except Rejection as rejection:
                return rejection

    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(run, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
