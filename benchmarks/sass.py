"""Reads the machine code that NVRTC makes of a kernel: its inner loop and its registers."""

import importlib.metadata
import re
import subprocess

INSTRUCTION = re.compile(r"(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d\s+)?([^\s;]+)\s*([^;]*);")


def run_tool(name, *arguments):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    tool = next(file.locate() for file in files if file.name == name)
    return subprocess.check_output([tool, *arguments], text=True)


def resources(cubin):
    """Such as {"REG": 64, "STACK": 0}. A register that spills shows as stack."""
    found = re.findall(r"\b([A-Z]+):(\d+)", run_tool("cuobjdump", "-res-usage", cubin))
    return {name: int(number) for name, number in found}


def listing(cubin):
    """Each instruction's (predicate, opcode, operands), and the position of each label."""
    code, labels = [], {}
    for label, *instruction in INSTRUCTION.findall(run_tool("nvdisasm", "-c", cubin)):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    return code, labels


def inner_loop(cubin, atomics):
    """The opcodes on the shortest way from a 16-byte load back to it through that many atomics.

    That is the way of a run that is finite, unscaled and within a usual histogram's range.
    """
    code, labels = listing(cubin)
    loads = [index for index, line in enumerate(code) if line[1].startswith("LDG.E.128")]
    loops = [loop for start in loads if (loop := _shortest_loop(code, labels, start, atomics))]
    assert loops, "the loop was not found"
    return [code[index][1] for index in min(loops, key=len)]


def _shortest_loop(code, labels, start, atomics):
    ways, seen = {(start, 0): []}, set()
    while ways and (start, atomics) not in ways:
        seen |= set(ways)
        following = {}
        for (index, done), way in ways.items():
            predicate, opcode, operands = code[index]
            targets = []
            if opcode.startswith("BRA"):
                targets.append(labels[re.search(r"\.L_x_\d+", operands)[0]])
            is_conditional = predicate or (opcode.startswith("BRA") and "," in operands)
            if is_conditional or not opcode.startswith(("BRA", "EXIT", "RET")):
                targets.append(index + 1)
            for target in targets:
                following[target, done + opcode.startswith("ATOMS")] = [*way, index]
        # The careful path has atomics too, but reads each element again.
        ways = {
            (index, done): way
            for (index, done), way in following.items()
            if (index, done) not in seen
            and done <= atomics
            and not re.fullmatch(r"LDG\.E(\.U16)?\.CONSTANT", code[index][1])
        }
    return ways.get((start, atomics))
