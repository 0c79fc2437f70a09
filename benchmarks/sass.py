"""Counts the instructions on the usual path through a CUDA kernel's inner loop."""

import importlib.metadata
import os
import re
import subprocess

from layerscope.kernels import _native

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d\s+)?(\S+)\s*([^;]*);")


def tool(name):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.name == name)


def listing(kernel, architecture="sm_90"):
    """(address, predicate, opcode, operands) for the kernel whose mangled name matches."""
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    command = [tool("cuobjdump"), "-sass", "-arch", architecture, _native.__file__]
    text = subprocess.check_output(command, text=True, env=environment)
    (body,) = [part for part in text.split("Function : ") if re.search(kernel, part.split("\n")[0])]
    return [(int(address, 16), *rest) for address, *rest in INSTRUCTION.findall(body)]


def loop_length(code, atomics):
    """The shortest way from the first 16-byte load back to it through `atomics` shared atomics.

    That is the way of a run that is finite, unscaled and within the histogram's range.
    """
    position = {address: index for index, (address, *_) in enumerate(code)}
    start = next(index for index, line in enumerate(code) if line[2].startswith("LDG.E.128"))
    frontier, seen, length = {(start, 0)}, set(), 0
    while frontier and (start, atomics) not in frontier:
        seen |= frontier
        following = set()
        for index, done in frontier:
            _, predicate, opcode, operands = code[index]
            done += opcode.startswith("ATOMS")
            if opcode.startswith("BRA"):
                following.add((position[int(operands.split()[-1], 16)], done))
            is_conditional = predicate or (opcode.startswith("BRA") and "," in operands)
            if is_conditional or not opcode.startswith(("BRA", "EXIT", "RET")):
                following.add((index + 1, done))
        # The careful path has atomics too, but reads each element again.
        frontier = {
            (index, done)
            for index, done in following - seen
            if done <= atomics and not re.match(r"LDG\.E\.U(8|16)", code[index][2])
        }
        length += 1
    assert frontier, "the loop was not found"
    return length
