"""Reads what XLA dumps of a program that it compiles for a GPU."""

import re

_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = .*? ([a-z][a-z\-]*)\(([^)]*)\)(.*)")


def moving_launches(folder):
    """The forward pass's launches that read or write an array which is new at each step."""

    def text(suffix):
        (path,) = folder.glob(f"*jit_forward*{suffix}")
        return path.read_text()

    entry = text("gpu_after_optimizations.txt").partition("\nENTRY")[2]
    instructions = {m[1]: m.groups()[1:] for m in _INSTRUCTION.finditer(entry)}
    moving = {
        (name, "")
        for name, (opcode, _, rest) in instructions.items()
        if opcode == "parameter" and re.search(r'op_name="(joined|last_tokens)', rest)
    }
    for allocation in text("buffer-assignment.txt").split("allocation ")[1:]:
        header = allocation.partition("\n")[0]
        if "maybe-live-out" in header and "parameter" not in header:
            moving |= set(re.findall(r"value: <\d+ ([^ {]+)(?:\{(\d*)\})?", allocation))
    assert len(moving) > 5, "XLA's dump has changed its format"

    def moves(name, index=None):
        if "#" in name:  # One element of a tuple.
            return moves(*name.split("#"))
        opcode, operands, rest = instructions[name]
        if opcode == "get-tuple-element":
            return moves(operands.strip("%"), re.search(r"index=(\d+)", rest)[1])
        if opcode in ("bitcast", "tuple"):
            parts = re.findall(r"%([^,\s]+)", operands)
            return moves(parts[int(index)]) if index else any(map(moves, parts))
        return any(name == own and index in (None, part) for own, part in moving)

    launches = re.findall(r'profile_annotation: "(.*)"', text("thunk_metadata.txt"))
    return [
        name
        for name in launches
        if name in instructions
        and any(map(moves, [name, *re.findall(r"%([^,\s]+)", instructions[name][1])]))
    ]
