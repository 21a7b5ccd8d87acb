"""Reads which GPU architectures a shared library holds code for. A wheel's version string does not say.

The code is in one section of the library. That section is a series of containers, one for each source file. A container
is a series of entries, one for each architecture.
"""

from __future__ import annotations

import io
import struct
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, NamedTuple

_FILE_HEADER_BYTES = 64

_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_ELF_SECTION_NAME = b".nv_fatbin\0"
_ELF_HEADER = struct.Struct("<40xQ10x3H")  # the section table's offset, row size and row count; the row of the names
_ELF_SECTION = struct.Struct("<I20xQQ")  # the offset of its name, its start, its size
_MAX_NAMES_BYTES = 1 << 20

_WINDOWS_MAGIC = b"MZ"
_WINDOWS_SECTION_NAME = b".nv_fatb"  # names have at most eight letters there
_DOS_HEADER = struct.Struct("<60xI")  # the offset of the PE header
_PE_HEADER = struct.Struct("<6xH12xH2x")  # the number of sections, the size of the optional header
_PE_SECTION = struct.Struct("<8s8xII16x")  # its name, its size, its start

_CONTAINER_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER_HEADER = struct.Struct("<6xHQ")  # the size of the header, the size of the body
_CONTAINER_SEARCH_BYTES = 4096  # there may be padding before a container
_MAX_CONTAINERS = 64  # all are built for the same architectures, so the first ones are enough

_ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # its kind, the size of the header, the size of the body, its architecture
_ENTRY_FLAGS = struct.Struct("<8xQ")  # these follow in a header that is long enough
_SPECIFIC_FLAG = 1 << 20

# The kinds of entry
_PTX = 1
_CUBIN = 2
_SPECIFIC = -1  # not a kind in the file: it stands for any entry that has _SPECIFIC_FLAG


class Architectures(NamedTuple):
    """Lists the compute capabilities that a library has code for, as numbers such as 86 for sm_86."""

    machine_code: frozenset
    ptx: frozenset
    specific: frozenset = frozenset()  # code such as sm_100a, which runs on that card and no later one

    def can_drive(self, card: int) -> bool:
        """Return whether any of the code runs on a card of this compute capability.

        Machine code runs on later cards of its own generation. The driver compiles PTX for any later card.
        """
        if card in self.specific:
            return True
        for architecture in self.machine_code:
            if _generation_of(architecture) == _generation_of(card) and architecture <= card:
                return True
        return any(architecture <= card for architecture in self.ptx)

    def __str__(self) -> str:
        general = [f"sm_{architecture}" for architecture in sorted(self.machine_code)]
        specific = [f"sm_{architecture}a" for architecture in sorted(self.specific)]
        machine_code = ", ".join(general + specific)
        if not self.ptx:
            return f"{machine_code} and no PTX"
        ptx = ", ".join(f"compute_{architecture}" for architecture in sorted(self.ptx))
        return f"{machine_code} and PTX for {ptx}"


class _Section(NamedTuple):
    start: int
    size: int


class _Entry(NamedTuple):
    kind: int
    architecture: int


def architectures_in(libraries: Iterable[Path]) -> Architectures | None:
    """Return the architectures in these libraries, or None if each has another format or holds no GPU code."""
    entries: set[_Entry] = set()
    for library in libraries:
        try:
            with library.open("rb") as file:
                section = _find_gpu_section(file)
                if section is not None:
                    entries.update(_entries_in_section(file, section))
        except (OSError, struct.error, IndexError, OverflowError, ValueError):
            continue  # the file is missing or damaged; the entries before the damage still count
    if not entries:
        return None
    return Architectures(
        machine_code=_architectures_of_kind(entries, _CUBIN),
        ptx=_architectures_of_kind(entries, _PTX),
        specific=_architectures_of_kind(entries, _SPECIFIC),
    )


def _generation_of(architecture: int) -> int:
    return architecture // 10


def _architectures_of_kind(entries: Iterable[_Entry], kind: int) -> frozenset:
    return frozenset(entry.architecture for entry in entries if entry.kind == kind)


def _read(file: BinaryIO, layout: struct.Struct) -> tuple:
    """Read one structure at the file's position."""
    return layout.unpack(file.read(layout.size))


def _find_gpu_section(file: BinaryIO) -> _Section | None:
    header = file.read(_FILE_HEADER_BYTES)
    if header.startswith(_WINDOWS_MAGIC):
        return _find_windows_section(file, header)
    if header.startswith(_ELF_MAGIC):
        return _find_elf_section(file, header)
    return None


def _find_windows_section(file: BinaryIO, header: bytes) -> _Section | None:
    (pe_header_offset,) = _DOS_HEADER.unpack_from(header)
    file.seek(pe_header_offset)
    section_count, optional_header_bytes = _read(file, _PE_HEADER)
    file.seek(optional_header_bytes, io.SEEK_CUR)
    table = file.read(_PE_SECTION.size * section_count)
    for name, size, start in _PE_SECTION.iter_unpack(table):
        if name == _WINDOWS_SECTION_NAME:
            return _Section(start, size)
    return None


def _find_elf_section(file: BinaryIO, header: bytes) -> _Section | None:
    table_offset, row_bytes, row_count, names_row = _ELF_HEADER.unpack_from(header)
    file.seek(table_offset)
    table = file.read(row_bytes * row_count)
    rows = [_ELF_SECTION.unpack_from(table, index * row_bytes) for index in range(row_count)]

    _, names_start, names_size = rows[names_row]
    file.seek(names_start)
    names = file.read(min(names_size, _MAX_NAMES_BYTES))
    for name_offset, start, size in rows:
        if names.startswith(_ELF_SECTION_NAME, name_offset):
            return _Section(start, size)
    return None


def _entries_in_section(file: BinaryIO, section: _Section) -> Iterator[_Entry]:
    """Yield the entries of the first containers in a section."""
    position = section.start
    for _ in range(_MAX_CONTAINERS):
        file.seek(position)
        padding = file.read(_CONTAINER_SEARCH_BYTES).find(_CONTAINER_MAGIC)
        container_start = position + padding
        if padding < 0 or container_start >= section.start + section.size:
            return
        file.seek(container_start)
        header_bytes, body_bytes = _read(file, _CONTAINER_HEADER)
        position = container_start + header_bytes
        container_end = position + body_bytes
        while position < container_end:
            file.seek(position)
            entry, entry_bytes = _read_entry(file)
            yield entry
            position += entry_bytes


def _read_entry(file: BinaryIO) -> tuple[_Entry, int]:
    """Read the entry at the file's position, and return it with its size."""
    kind, header_bytes, body_bytes, architecture = _read(file, _ENTRY_HEADER)
    if header_bytes >= _ENTRY_HEADER.size + _ENTRY_FLAGS.size:
        (flags,) = _read(file, _ENTRY_FLAGS)
        if flags & _SPECIFIC_FLAG:
            kind = _SPECIFIC
    size = max(header_bytes + body_bytes, _ENTRY_HEADER.size)  # a damaged size of 0 must not cause an endless loop
    return _Entry(kind, architecture), size
