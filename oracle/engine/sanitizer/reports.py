"""Reads what compute-sanitizer prints, and puts it into words."""

from __future__ import annotations

import re
from typing import NamedTuple

from oracle.core.results import UNINITIALISED, Outcome

# The kernels of torch and of NVIDIA's libraries, which the target at most calls. Only those that
# are certainly theirs: the names are matched both mangled and plain.
LIBRARIES = (
    "^_ZN2at|^_ZN14at_cuda_detail|^(void )?at::|at_cuda_detail::|pytorch_flash|PyTorchMemEff"
    "|nvjet_|cublas|cudnn|_xmma_|cutlass_[0-9]+_(simt|tensorop|wmma)|gemvx|gemv2[NT]|gemmSN_|gemmk1"
    "|softmax_warp_forward|elementwise_kernel_with_index|^Mem(cpy|set)|^oracle_fill|^triton_(poi|red|per|tem|for)_"
)
OF_BARRIERS = ("racecheck", "synccheck")
_PREFIX = "========="
_CHATTER = re.compile(r"COMPUTE-SANITIZER|\w+ SUMMARY|Target app|Warning: (?!.*Race)")
_PLACE = re.compile(r"\bat (.+?)\+0x[0-9a-f]+(?: in (\S+:\d+))?")
_FRAME = re.compile(r"Device Frame: ?(.+?)\+0x[0-9a-f]+")
_ACCESS = re.compile(r"Invalid (?:__)?(\w+?)(?:__)? (read|write|atomic)\w* of size (\d+)")
_MOST_LINES = 14


class Complaint(NamedTuple):
    """One error, as the lines that tell of it."""

    lines: list[str]

    @property
    def kernel(self) -> str:
        """The outermost function that it names, without its parameters."""
        text = "\n".join(self.lines)
        names = _FRAME.findall(text) or [name for name, _ in _PLACE.findall(text)[:1]]
        return names[-1].removeprefix("void ") if names else ""

    @property
    def is_planted(self) -> bool:
        return self.kernel.startswith("oracle_plant")

    @property
    def where(self) -> str:
        return _place(next(filter(_PLACE.search, self.lines), ""), self.kernel)

    def outcome(self, tool: str) -> Outcome:
        symptom, facts = _WORDS[tool](self)
        kind = {"memcheck": "out of bounds", "initcheck": "wrong value"}.get(tool, "race")
        trace = "\n".join([f"{tool} reports:", *self.lines[:_MOST_LINES]])
        return Outcome("failed", facts, kind, symptom, trace)


def complaints(output: str) -> list[Complaint]:
    """Each begins with a line that is not indented."""
    found: list[list[str]] = []
    for line in output.splitlines():
        text = line.removeprefix(_PREFIX)
        if text == line or not text.strip():
            continue
        if not text.startswith("  "):
            found.append([])
        if found:
            found[-1].append(text.strip())
    return [Complaint(lines) for lines in found if not _CHATTER.match(lines[0])]


def is_library(kernel: str) -> bool:
    return bool(re.search(LIBRARIES, kernel))


def plain_name(function: str) -> str:
    """Without its types and parameters."""
    bare = re.sub(r"^void |<unnamed>::|\(anonymous namespace\)::", "", function)
    return re.split(r"[<(]", bare)[0]


def _place(line: str, kernel: str = "") -> str:
    """As in "norm (norm.cu:12)". Code that was built without `-lineinfo` has no lines."""
    found = _PLACE.search(line)
    name = plain_name(kernel or (found[1] if found else ""))
    return f"{name or 'the kernel'} ({found[2]})" if found and found[2] else name or "the kernel"


def _bad_access(complaint: Complaint) -> tuple[str, str]:
    first, text = complaint.lines[0], " ".join(complaint.lines)
    if not (access := _ACCESS.match(first)):
        symptom = "misaligned-access" if "isaligned" in first else "sanitizer"
        return symptom, f"memcheck reports of {complaint.where}: {first}."
    space, verb, size = access[1], "read" if access[2] == "read" else "write", access[3]
    facts = f"{complaint.where} {verb}s {size} bytes of {space} memory"
    if "misaligned" in text:
        return "misaligned-access", f"{facts} at an address that is no multiple of {size}."
    beyond = re.search(r"([\d,]+) bytes (after|before) the nearest .*? of size ([\d,]+)", text)
    how = f", {beyond[1]} bytes {beyond[2]} an allocation of {beyond[3]}" if beyond else ""
    return f"out-of-bounds-{verb}", f"{facts} out of bounds{how}."


def _race(complaint: Complaint) -> tuple[str, str]:
    accesses = [
        f"a {found[1].lower()} in {_place(line)}"
        for line in complaint.lines
        if (found := re.search(r"(Read|Write|Atomic) access", line))
    ]
    if len(accesses) < 2:
        return "race-shared-memory", f"racecheck reports: {complaint.lines[0]}."
    facts = f"A race in shared memory: nothing orders {accesses[0]} and {accesses[1]}."
    if complaint.lines[0].startswith("Warning"):
        hint = "The threads of a warp need __syncwarp(), and an async copy needs its wait."
    else:
        hint = "A barrier such as __syncthreads() is missing, or the wait for an async copy."
    return "race-shared-memory", f"{facts} {hint}"


def _bad_barrier(complaint: Complaint) -> tuple[str, str]:
    first = complaint.lines[0].removeprefix("Barrier error detected.").strip(" .")
    if "Divergent" in first:
        return "divergent-barrier", f"Only some threads reach the barrier in {complaint.where}."
    if "Invalid arguments" in first:
        facts = (
            f"The mask of a warp's barrier in {complaint.where} leaves out a thread that calls it."
        )
        return "divergent-barrier", facts
    return "divergent-barrier", f"A barrier in {complaint.where} is misused: {first}."


def _unwritten(complaint: Complaint) -> tuple[str, str]:
    return UNINITIALISED, f"{complaint.where} reads global memory that nothing has written."


_WORDS = {
    "memcheck": _bad_access,
    "racecheck": _race,
    "synccheck": _bad_barrier,
    "initcheck": _unwritten,
}
