"""What a GPU program costs, read from the text of its optimised HLO."""

import collections
import math
import re
from typing import NamedTuple

_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_JOINING = "reduce_sub_computation"  # adds up the parts of a matrix product that XLA has split
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    result: str  # such as "f32[8,128]{1,0}"
    opcode: str
    rest: str

    def called(self, *roles: str) -> list[str]:
        """The computations that it runs in these roles."""
        lists = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{[^}}]*\}}|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(lists))

    @property
    def mebibytes(self) -> float:
        shapes = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", self.result)
        bits = (
            int(width or 8) * math.prod(map(int, filter(None, sizes.split(","))))
            for _, width, sizes in shapes
        )
        return sum(bits) / 2**23


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        body: list[Instruction] = []
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                body = self.computations["ENTRY" if header[1] else header[2]] = []
            elif parts := _INSTRUCTION.match(line):
                body.append(Instruction(*parts.groups()))

    def costs(self) -> dict[str, int]:
        """Counts over the program's text: a loop's body counts once, however often it turns.

        A host wait is a branch, or a loop of unknown length. The host must fetch its condition.
        """
        totals: dict[str, float] = collections.Counter()
        self._count("ENTRY", False, totals)
        names = "launches", "loop launches", "host waits", "loop copy MiB", "loop exponentials"
        return {name: round(totals[name]) for name in names}

    def integer_products(self) -> tuple[int, int]:
        """How many int8 products run as matrix products, and how many as plain sums."""
        instructions = [each for body in self.computations.values() for each in body]
        tiled = {
            name
            for each in instructions
            if "__triton" in each.rest
            for name in each.called("calls")
        }
        products = sums = 0
        for name, body in self.computations.items():
            from_bytes = any(each.result.startswith("s8[") for each in body)
            for each in body:
                if "s32[" in each.result and "dot_general" in each.rest:
                    if "__cublas" in each.rest or (
                        each.opcode == "dot" and name in tiled and from_bytes
                    ):
                        products += 1
                    elif each.opcode in ("dot", "reduce") and _JOINING not in each.rest:
                        sums += 1
        return products, sums

    def kernels(self, name: str) -> int:
        """How many calls there are to library kernels whose name holds this text."""
        target = re.compile(rf'custom_call_target="[^"]*{name}')
        return sum(bool(target.search(e.rest)) for body in self.computations.values() for e in body)

    def _count(self, name: str, looping: bool, totals: dict[str, float]) -> None:
        for each in self.computations[name]:
            if each.opcode in ("while", "conditional", "call"):
                counted = each.opcode == "call" or "known_trip_count" in each.rest
                totals["host waits"] += not counted
                roles = "body", "to_apply", r"\w+_computations?", *["condition"] * (not counted)
                for inner in each.called(*roles):
                    self._count(inner, looping or each.opcode == "while", totals)
            elif each.opcode not in _BOOKKEEPING and not each.opcode.endswith("-done"):
                totals["loop launches" if looping else "launches"] += 1
                inside = self._inside(each)
                work = {part.opcode for part in inside} - _BOOKKEEPING - {"fusion", "fusion-start"}
                totals["loop copy MiB"] += (
                    looping * (work <= {"copy", "concatenate"}) * each.mebibytes
                )
                totals["loop exponentials"] += looping * sum(
                    p.opcode == "exponential" for p in inside
                )

    def _inside(self, instruction: Instruction) -> list[Instruction]:
        bodies = (self.computations[name] for name in instruction.called("calls"))
        return [
            instruction,
            *(part for body in bodies for each in body for part in self._inside(each)),
        ]
