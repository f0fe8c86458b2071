"""A `Trial` in a long-lived process of its own, so that frameworks share no threads or heap."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from benchmarks.harness.trial import Opening, Task, Trial

# These override OpenBLAS's choice of kernels for the host, which can halve its speed.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# With a cold cache, Numba takes minutes over PyTensor's larger models.
REPLY_TIMEOUT_SECONDS = 900
EXIT_TIMEOUT_SECONDS = 5

Reply = TypeVar("Reply")


class ContenderError(Exception):
    """A contender raised, crashed or hung."""


class Worker:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        for variable in UNSET_VARIABLES:
            os.environ.pop(variable, None)
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, environment or {}))
        self.process.start()
        far_end.close()

    def start(self, task: Task, contender: str) -> Opening:
        """Begin a trial, in place of the one before."""
        opening: Opening = self.ask((task, contender), Trial.start)
        return opening

    def call(self, method: Callable[..., Reply], *arguments: Any) -> Reply:
        """Run a method of the trial in the worker's process."""
        return self.ask(None, method, *arguments)

    def ask(
        self, entry: tuple[Task, str] | None, method: Callable[..., Reply], *arguments: Any
    ) -> Reply:
        try:
            self.connection.send((entry, method.__name__, arguments))
            if not self.connection.poll(REPLY_TIMEOUT_SECONDS):
                self.close()
                raise ContenderError(f"no reply in {REPLY_TIMEOUT_SECONDS} s")
            reply: Reply | ContenderError = self.connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise ContenderError(f"the process ended with code {self.process.exitcode}") from None
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def close(self) -> None:
        self.connection.close()
        self.process.join(EXIT_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.join()


def serve(connection: Connection, environment: Mapping[str, str]) -> None:
    os.environ["DLPLUGINS_CACHE_DIR"] = ""  # A first step is to include compiling.
    os.environ.update(environment)  # No framework has been imported yet.
    # Standard output carries the report, so whatever a framework prints goes elsewhere.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    trial = None
    while True:
        try:
            entry, method, arguments = connection.recv()
        except EOFError:
            return
        try:
            if entry:
                task, contender = entry
                trial = task.trial(contender)
            reply = getattr(trial, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = ContenderError(f"{type(error).__name__}: {error}")
        connection.send(reply)
