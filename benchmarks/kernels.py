"""Counts the kernels, loops and branches in the text of a program that XLA has compiled."""

import collections
import re
from typing import NamedTuple

# These only name or arrange buffers, and launch nothing.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
    "add-dependency",
}
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLEES = re.compile(r"(?:body|condition|to_apply|calls|_computations?)=(\{[^}]*\}|[^\s,]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Counts(NamedTuple):
    launches: int
    """In every cycle. A loop of fixed length counts its kernels in each of its rounds."""
    waits: int
    """Loops of unknown length, and branches: the host must read a result before it goes on."""
    behind_waits: int
    """The kernels inside those, each counted once."""


def in_scan(text: str, length: int) -> Counts:
    """The counts for one round of the only loop that has this length."""
    computations = _computations(text)
    (scan,) = (line for lines in computations.values() for line in lines if _trips(line) == length)
    counts = _count(computations, _body(scan))
    return Counts(*(counts[name] for name in Counts._fields))


def _computations(text: str) -> dict[str, list[str]]:
    blocks = re.findall(r"^(?:ENTRY )?%?(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    return {name: lines.splitlines() for name, lines in blocks}


def _trips(line: str) -> int | None:
    found = _TRIPS.search(line)
    return int(found[1]) if found else None


def _body(loop: str) -> str:
    return re.findall(r"body=%?([^\s,]+)", loop)[0]


def _count(computations: dict[str, list[str]], name: str) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for line in computations[name]:
        operation = found[1] if (found := _OPERATION.search(line)) else None
        callees = re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(line)))
        if operation is None or operation in _FREE or operation.endswith("-done"):
            continue
        if operation == "while" and (trips := _trips(line)) is not None:
            counts.update({key: trips * n for key, n in _count(computations, _body(line)).items()})
        elif operation in ("while", "conditional"):
            counts["waits"] += 1
            for inner in (_count(computations, callee) for callee in callees):
                counts.update(
                    waits=inner["waits"], behind_waits=inner["launches"] + inner["behind_waits"]
                )
        elif operation in ("call", "async-start"):
            counts.update(_count(computations, callees[0]))
        else:
            counts["launches"] += 1
    return counts
