"""Reads the sections of a cubin, which is a 64-bit ELF file."""

import struct

from ..errors import KernelError

_NOBITS = 8  # the type of a section that has a size and no content, such as shared memory
_NAMING = (".strtab", ".shstrtab", ".symtab", ".debug", ".rela.debug", ".rel.debug", ".note")


def _sections(cubin: bytes) -> dict[str, str]:
    """Each one's alignment, size and content."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count, names_index = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<II16xQQ8xQ", cubin, table + index * step) for index in range(count)]
    names, found = headers[names_index][2], {}
    for name, kind, offset, size, alignment in headers[1:]:
        title = cubin[names + name : cubin.index(b"\0", names + name)].decode()
        found[title] = f"{alignment} {size} {'' if kind == _NOBITS else cubin[offset : offset + size].hex()}"
    return found


def function_sections(cubin: bytes, function: str) -> list[str]:
    """The function's instructions and attributes, then those of the whole module, without any function's name."""
    sections = {title: content for title, content in _sections(cubin).items() if not title.startswith(_NAMING)}
    functions = [title.removeprefix(".text") for title in sections if title.startswith(".text.")]
    if f".{function}" not in functions:
        raise KernelError(f'there is no extern "C" kernel named {function}')
    found = []
    for title, content in sections.items():
        owner = next((each for each in functions if title.endswith(each)), "")
        found.append(f"{owner == f'.{function}'} {title.removesuffix(owner)} {content}")
    return sorted(found)
