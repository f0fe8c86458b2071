"""A `Training` in a long-lived process of its own, so that frameworks share no threads or heap."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from benchmarks.training import Training
from benchmarks.workloads import Workload

# These override OpenBLAS's choice of kernels for the host, which can halve its speed.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
REPLY_TIMEOUT_SECONDS = 300
EXIT_TIMEOUT_SECONDS = 5

Reply = TypeVar("Reply")


class ContenderError(Exception):
    """A contender raised, crashed or hung."""


class Worker:
    def __init__(self, contender_name: str, workload: Workload) -> None:
        for variable in UNSET_VARIABLES:
            os.environ.pop(variable, None)
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, contender_name, workload))
        self.process.start()
        far_end.close()

    def call(self, method: Callable[..., Reply], *arguments: Any) -> Reply:
        """Run a method of `Training` in the worker's process."""
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(REPLY_TIMEOUT_SECONDS):
                self.process.kill()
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


def serve(connection: Connection, contender_name: str, workload: Workload) -> None:
    # Standard output carries the report, so whatever a framework prints goes elsewhere.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    training = None
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            # Made on the first call, so that a failure to import or build has a caller to reach.
            training = training or Training(contender_name, workload)
            reply = method(training, *arguments)
        except Exception as error:
            traceback.print_exc()
            reply = ContenderError(f"{type(error).__name__}: {error}")
        connection.send(reply)
