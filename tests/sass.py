"""Reads a cubin's machine code."""

import re
import subprocess
from collections import Counter
from typing import NamedTuple

import pytest


class Instruction(NamedTuple):
    address: int
    opcode: str  # without its modifiers
    text: str


def disassemble(cubin, folder):
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (tool := find_nvidia_binary_utility("nvdisasm")):
        pytest.skip("nvdisasm is not installed")
    (folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.run([tool, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout
    labels = dict(re.findall(r"(\.L_x_\d+):\s+(?:\.L_x_\d+:\s+)*/\*(\w+)\*/", listing))
    listing = re.sub(r"`\((\.L_x_\d+)\)", lambda match: f"0x{labels.get(match[1], 'ffffff')}", listing)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+((?:@!?\w+\s+)?(\w+).*?);", listing)
    return [Instruction(int(address, 16), opcode, text) for address, text, opcode in lines]


def opcodes(instructions):
    return Counter(instruction.opcode for instruction in instructions)


def main_loops(instructions, product):
    """The opcodes of each innermost loop that holds the opcode `product`."""
    last_exit = max(instruction.address for instruction in instructions if instruction.opcode == "EXIT")
    loops = {}
    for address, opcode, text in instructions:
        # What follows the last exit are retries of waits, which jump back but are no loops.
        if opcode == "BRA" and address < last_exit and (target := int(text.rpartition("0x")[2], 16)) < address:
            loops[target] = address
    bodies = {span: opcodes(i for i in instructions if span[0] <= i.address <= span[1]) for span in loops.items()}
    spans = [span for span, body in bodies.items() if body[product]]
    return [bodies[a, b] for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]


def _registers(first, count):
    return frozenset(range(first, first + count))


def _product_operands(text):
    """The accumulator of an HGMMA, and its left operand if that is in registers."""
    columns, total, left = re.search(r"HGMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+))?", text).groups()
    return _registers(int(total), int(columns) // 2) | (_registers(int(left), 4) if left else frozenset())


def _named_registers(text):
    """A vector counts as its first register, which is enough: operands lie in aligned runs of four."""
    return {int(number) for number in re.findall(r"\bR(\d+)", text)}


def touches_of_operands_in_flight(instructions):
    """What reads or writes a wgmma's registers before its wait, on any path. PTX leaves that undefined."""
    position = {instruction.address: index for index, instruction in enumerate(instructions)}
    found, seen, paths = set(), set(), [(0, (), frozenset())]  # with the committed groups, and the open one
    while paths:
        if (path := paths.pop()) in seen or path[0] == len(instructions):
            continue
        seen.add(path)
        index, groups, started = path
        _, opcode, text = instructions[index]
        if opcode == "HGMMA":
            started |= _product_operands(text)
            if "gsb0" in text:
                groups, started = (*groups, started)[-4:], frozenset()
        elif "WARPGROUP.DEPBAR" in text:
            pending = int(text.rpartition("0x")[2], 16)
            groups = groups[-pending:] if pending else ()
        elif _named_registers(text) & started.union(*groups):
            found.add(instructions[index])
        if opcode == "BRA":
            paths.append((position[int(text.rpartition("0x")[2], 16)], groups, started))
        if opcode not in ("BRA", "EXIT") or re.search(r"^@|\bU?P\d|BRA\.DIV", text):
            paths.append((index + 1, groups, started))
    return sorted(found)
