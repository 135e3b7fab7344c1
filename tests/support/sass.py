"""Reads the machine code of a compiled kernel, as `cuobjdump -sass` lists it."""

import re
from typing import NamedTuple

# Newer architectures have hints for the scheduler after the operands, which begin with ? or &.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;?&]*)[^;]*;")
_MOST_GROUPS = 32


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    name: str
    operands: list[str]

    @property
    def target(self):
        """Where a branch goes."""
        return int(self.operands[-1], 16) if self.name.startswith("BRA") else None


def parse(listing):
    return [
        Instruction(int(address, 16), bool(guard), name, [o.strip() for o in rest.split(",")])
        for address, guard, name, rest in _LINE.findall(listing)
    ]


def loops(code):
    """The instructions of each loop that holds no other loop."""
    spans = [(i.target, i.address) for i in code if i.target is not None and i.target < i.address]
    inner = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    return [[i for i in code if a <= i.address <= b] for a, b in inner]


def count(code, *names):
    return sum(each.name.startswith(names) for each in code)


def overwritten_registers(code):
    """The registers that are written, on any path, while a wgmma that uses them may still run.

    A wgmma runs until a wait allows fewer groups to be pending than were committed after it.
    """
    if not count(code, "HGMMA"):
        return set()
    index = {each.address: at for at, each in enumerate(code)}
    found, seen, paths = set(), set(), [(0, (), frozenset())]
    while paths:
        if (state := paths.pop()) in seen:
            continue
        seen.add(state)
        at, groups, uncommitted = state
        now = code[at]
        if now.name.startswith("HGMMA"):
            columns = int(re.search(r"\.64x(\d+)x", now.name)[1])
            uncommitted |= _run(now.operands[0], columns // 2) | _run(now.operands[1], 4)
            if now.operands[-1] == "gsb0":
                groups, uncommitted = (*groups, uncommitted)[-_MOST_GROUPS:], frozenset()
        elif now.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - int(now.operands[-1], 16), 0) :]
        elif groups or uncommitted:
            found |= _written(now) & uncommitted.union(*groups)
        if now.target is not None:
            paths.append((index[now.target], groups, uncommitted))
        always = not now.is_conditional and len(now.operands) == 1
        if not (always and now.name in ("BRA", "EXIT")) and at + 1 < len(code):
            paths.append((at + 1, groups, uncommitted))
    return found


def _written(instruction):
    name, operands = instruction.name, instruction.operands
    if name.startswith(("SHFL", "LOP3", "ATOM")) and operands[0].startswith("P"):
        operands = operands[1:]
    is_four = ".128" in name or re.match(r"LDSM.*\.4$|HMMA", name)
    is_two = re.search(r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", name)
    return _run(operands[0], 4 if is_four else 2 if is_two else 1)


def _run(operand, size):
    """`size` registers from the one that `operand` names, or none if it is no register."""
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + size) if first else ())
