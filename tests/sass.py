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
