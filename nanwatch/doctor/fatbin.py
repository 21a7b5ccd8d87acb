"""Reads which GPU architectures a shared library holds code for. A wheel's version string does not say."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import BinaryIO, Iterable, NamedTuple

_CONTAINER_MAGIC = 0xBA55ED50
_PTX, _CUBIN, _SPECIFIC = 1, 2, -1  # the kinds of entry; the last is our own
_SPECIFIC_FLAG = 1 << 20
_CONTAINERS = 64  # one per source file, all built for the same architectures


class Architectures(NamedTuple):
    machine_code: frozenset
    ptx: frozenset
    specific: frozenset = frozenset()  # code such as sm_100a, which runs on that card and no later one

    def can_drive(self, card: int) -> bool:
        """Machine code runs on later cards of its own generation; the driver compiles PTX for any later card."""
        native = any(arch // 10 == card // 10 and arch <= card for arch in self.machine_code)
        return native or card in self.specific or any(arch <= card for arch in self.ptx)

    def __str__(self) -> str:
        ptx = ", ".join(f"compute_{arch}" for arch in sorted(self.ptx))
        native = [
            *(f"sm_{arch}" for arch in sorted(self.machine_code)),
            *(f"sm_{arch}a" for arch in sorted(self.specific)),
        ]
        return ", ".join(native) + (f" and PTX for {ptx}" if ptx else " and no PTX")


def _gpu_code(file: BinaryIO) -> tuple[int, int] | None:
    """Where its section starts, and its size."""
    header = file.read(64)
    if header[:2] == b"MZ":
        return _windows_section(file, header, b".nv_fatb")  # names have eight letters there
    return _elf_section(file, header, b".nv_fatbin") if header[:6] == b"\x7fELF\x02\x01" else None


def _windows_section(file: BinaryIO, header: bytes, wanted: bytes) -> tuple[int, int] | None:
    file.seek(struct.unpack_from("<I", header, 60)[0])
    count, optional_bytes = struct.unpack("<6xH12xH2x", file.read(24))
    file.seek(optional_bytes, 1)
    sections = struct.iter_unpack("<8s8xII16x", file.read(40 * count))
    return next(((start, size) for name, size, start in sections if name == wanted), None)


def _elf_section(file: BinaryIO, header: bytes, wanted: bytes) -> tuple[int, int] | None:
    (table,), (entry_size, count, names_index) = (
        struct.unpack_from("<Q", header, 40),
        struct.unpack_from("<3H", header, 58),
    )
    file.seek(table)
    entries = file.read(entry_size * count)
    sections = [struct.unpack_from("<I20xQQ", entries, index * entry_size) for index in range(count)]
    file.seek(sections[names_index][1])
    names = file.read(min(sections[names_index][2], 1 << 20))
    return next(((start, size) for name, start, size in sections if names.startswith(wanted + b"\0", name)), None)


def _entries(file: BinaryIO, start: int, size: int) -> Iterable[tuple[int, int]]:
    at = start
    for _ in range(_CONTAINERS):
        file.seek(at)
        padding = file.read(4096).find(struct.pack("<I", _CONTAINER_MAGIC))
        if padding < 0 or at + padding >= start + size:
            return
        file.seek(at + padding)
        header, body = struct.unpack("<6xHQ", file.read(16))
        at += padding + header
        end = at + body
        while at < end:
            file.seek(at)
            kind, header, body, arch = struct.unpack("<H2xIQ12xI", file.read(32))
            flags = struct.unpack("<8xQ", file.read(16))[0] if header >= 48 else 0
            yield _SPECIFIC if flags & _SPECIFIC_FLAG else kind, arch
            at += max(header + body, 32)


def architectures_in(libraries: Iterable[Path]) -> Architectures | None:
    """None if no library shows any: it is of another format, or holds no GPU code."""
    found: set[tuple[int, int]] = set()
    for library in libraries:
        try:
            with library.open("rb") as file:
                section = _gpu_code(file)
                found.update(_entries(file, *section) if section else ())
        except (OSError, struct.error, IndexError, OverflowError, ValueError):
            continue
    if not found:
        return None
    return Architectures(
        *(frozenset(arch for kind, arch in found if kind == wanted) for wanted in (_CUBIN, _PTX, _SPECIFIC))
    )
