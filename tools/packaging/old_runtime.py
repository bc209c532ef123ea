"""Lets two of conda-forge's libraries load on the old C++ runtime that manylinux_2_28 allows.

conda-forge has them only as shared libraries, which import four symbols of newer runtimes. Only
code that attncheck never runs calls those, so the copies import them weakly and without a version.
auditwheel refuses the wheel if any other new symbol turns up.
"""

from pathlib import Path

import lief

UNUSED_IMPORTS = {
    # It prints vectors of f16.
    "libhwy.so.1": {"__extendhfdf2"},
    "librapidcheck.so": {
        # They keep the exception of a failed property, and we use only the generators.
        "_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv",
        "_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv",
        # For a vector of more bytes than an address can count.
        "_ZSt28__throw_bad_array_new_lengthv",
    },
}


def adapt(source: Path, unused: set[str], copy: Path) -> None:
    library = lief.ELF.parse(source)
    imports = [symbol for symbol in library.dynamic_symbols if symbol.imported]
    for symbol in imports:
        if symbol.name in unused:
            symbol.binding = lief.ELF.Symbol.BINDING.WEAK
            symbol.symbol_version.as_global()

    still_needed = {
        symbol.symbol_version.symbol_version_auxiliary.name
        for symbol in imports
        if symbol.symbol_version.has_auxiliary_version
    }
    for requirement in list(library.symbols_version_requirement):
        versions = {version.name for version in requirement.get_auxiliary_symbols()}
        for version in versions - still_needed:
            requirement.remove_aux_requirement(version)
        if versions.isdisjoint(still_needed):
            library.remove_version_requirement(requirement.name)
    library.write(copy)


def adapt_libraries(source: Path, destination: Path) -> None:
    for name, unused in UNUSED_IMPORTS.items():
        adapt(source / name, unused, destination / name)
