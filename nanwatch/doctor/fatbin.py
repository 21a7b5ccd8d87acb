"""Reads which GPU architectures a shared library holds code for. A wheel's version string does not say."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import BinaryIO, Iterable, NamedTuple

_CONTAINER_MAGIC = 0xBA55ED50
_PTX, _CUBIN = 1, 2
_CONTAINERS = 64  # one per source file, all built for the same architectures


class Architectures(NamedTuple):
    machine_code: frozenset
    ptx: frozenset

    def can_drive(self, card: int) -> bool:
        """Machine code runs on later cards of its own generation; the driver compiles PTX for any later card."""
        native = any(arch // 10 == card // 10 and arch <= card for arch in self.machine_code)
        return native or any(arch <= card for arch in self.ptx)

    def __str__(self) -> str:
        ptx = ", ".join(f"compute_{arch}" for arch in sorted(self.ptx))
        return ", ".join(f"sm_{arch}" for arch in sorted(self.machine_code)) + (
            f" and PTX for {ptx}" if ptx else " and no PTX"
        )


def _section(file: BinaryIO, wanted: bytes) -> tuple[int, int] | None:
    header = file.read(64)
    if header[:6] != b"\x7fELF\x02\x01":
        return None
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
            yield kind, arch
            at += max(header + body, 32)


def architectures_in(libraries: Iterable[Path]) -> Architectures | None:
    """None if no library shows any: it is not ELF, or holds no GPU code."""
    found: set[tuple[int, int]] = set()
    for library in libraries:
        try:
            with library.open("rb") as file:
                section = _section(file, b".nv_fatbin")
                found.update(_entries(file, *section) if section else ())
        except (OSError, struct.error, IndexError, OverflowError, ValueError):
            continue
    if not found:
        return None
    return Architectures(*(frozenset(arch for kind, arch in found if kind == wanted) for wanted in (_CUBIN, _PTX)))
