"""All that a process needs to run a plan, in the form that the cache on disk keeps."""

import json
from itertools import accumulate, pairwise
from typing import NamedTuple

ENTRY = "run"
FILL_SIZES = "fill_sizes"
CONSTANTS = "constants"
"""The table that is given the address of each constant, once the code is loaded."""
CALLBACK_AT = 8
"""Where in the arena the address of `i64 callback(table)` is. That gives 0 if it failed."""


class Artifact(NamedTuple):
    code: list[bytes]
    """Object files, with no address in them."""
    constants: list[bytes]
    nbytes: int
    """Of its arena, unless sizes vary."""
    is_parallel: bool
    variables: int
    sizes: int
    """The length of its table of sizes."""
    has_aliases: bool
    prepares: bool
    """Whether its arena keeps work from one run to the next."""

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the code and the constants."""
        parts = [*self.code, *self.constants]
        return b"".join(
            [json.dumps([len(self.code), list(map(len, parts)), *self[2:]]).encode(), b"\n", *parts]
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> "Artifact":
        heading, _, rest = content.partition(b"\n")
        files, lengths, *fields = json.loads(heading)
        parts = [rest[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]
        return cls(parts[:files], parts[files:], *fields)
