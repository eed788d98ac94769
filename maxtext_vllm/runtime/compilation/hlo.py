"""Reads the text of a program that XLA has compiled."""

import functools
import math
import re

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_OPCODE = re.compile(r" = .*? ([a-z][a-z\-]*)\(")
_CALLEES = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[^,\s]+)")
_NAME = re.compile(r"[\w.\-]+")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{(?:"n":"(\d+)")?\}')
_COPY = re.compile(r" = \(?\w+\[([\d,]+)\].*? (?:copy|copy-start|transpose)\(")
_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)
_SHAPE = re.compile(r"\w+\[([\d,]*)\]")
_HOST_CALLBACK = re.compile(r'custom_call_target="[^"]*callback|is_host_transfer=true')


def host_round_trips(compiled_text: str) -> int:
    """Counts how often one run of a program waits for the host, given `Compiled.as_text()`.

    On a GPU the host reads the predicate of each conditional, and of each loop whose trip count is
    unknown. Those count, as do callbacks. What lies in a loop of known trip count counts that many
    times, what lies in any other loop counts once, and a conditional takes its costliest branch.
    """
    computations, entry = _parse(compiled_text)

    @functools.cache
    def in_computation(name: str) -> int:
        return sum(map(in_instruction, computations[name]))

    def in_instruction(line: str) -> int:
        match = _OPCODE.search(line)
        opcode = match[1] if match else ""
        if opcode.endswith(("-done", "-update")):  # Counted where it started.
            return 0
        # A name in the metadata, or in a kernel's source, may look like an attribute.
        attributes = re.split(r", (?:metadata|backend_config)=", line, maxsplit=1)[0]
        callees = _NAME.findall(" ".join(_CALLEES.findall(attributes)))
        inside = [in_computation(name) for name in callees]
        if opcode == "conditional":
            return 1 + max(inside)
        if opcode == "while":
            known = _TRIP_COUNT.search(line)
            return int(known[1] or 0) * sum(inside) if known else 1 + sum(inside)
        return bool(_HOST_CALLBACK.search(attributes)) + sum(inside)

    return in_computation(entry)


def copied_sizes(compiled_text: str) -> set[int]:
    """Returns the element counts of the arrays that the program copies or transposes."""
    return {math.prod(map(int, shape.split(","))) for shape in _COPY.findall(compiled_text)}


def exchanged_sizes(compiled_text: str) -> set[int]:
    """Returns the element counts of the arrays that a device gets from collectives."""
    shapes = _SHAPE.findall(" ".join(_COLLECTIVE.findall(compiled_text)))
    return {math.prod(int(size) for size in shape.split(",") if size) for shape in shapes}


def _parse(text: str) -> tuple[dict[str, list[str]], str]:
    """Returns the instructions of each computation, and the name of the one that runs first."""
    computations: dict[str, list[str]] = {}
    instructions: list[str] = []
    entry = None
    for line in text.splitlines():
        if header := _HEADER.match(line):
            instructions = computations.setdefault(header[2], [])
            if header[1]:
                entry = header[2]
        elif line.startswith(" "):
            instructions.append(line)
    if entry is None:
        raise ValueError("This is not compiled HLO: it has no ENTRY. Pass `Compiled.as_text()`.")
    return computations, entry
