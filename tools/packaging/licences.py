"""The licences of what the portable wheel bundles, from the packages that it was built with."""

import importlib.metadata
import json
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

ENVIRONMENT = Path(sys.prefix)
# By the start of a shared library's name.
SHARED = {
    "libboost_context": "libboost",
    "libbz2": "bzip2",
    "libcrypto": "openssl",
    "libfmt": "fmt",
    "libgomp": "libgomp",
    "libhwy": "libhwy",
    "librapidcheck": "rapidcheck",
    "libzip": "libzip",
}
COMPILED_IN = (
    "cli11",
    "cuda-cudart-static_linux-64",
    "dlpack",
    "eigen",
    "libstdcxx-devel_linux-64",
    "nlohmann_json",
)
PREFACE = """\
This wheel holds code of these projects. Each one's licence is in the folder of its name.
The recipe of each conda-forge package says where its source is: https://conda-forge.org/packages/
The symbol tables of libhwy and librapidcheck were changed, so that they load on older systems.

"""


def record_of(package: str) -> dict[str, Any]:
    paths = ENVIRONMENT.glob(f"conda-meta/{package}-[0-9]*.json")
    record: dict[str, Any] = json.loads(next(paths).read_text())
    return record


def texts_in(record: dict[str, Any]) -> Path:
    return Path(record["extracted_package_dir"], "info/licenses")


def copy_package(package: str, folder: Path) -> str:
    record = record_of(package)
    if "GCC-exception" in record["license"]:
        # GCC's packages have only the exception, and the linker's has the GPL that it amends.
        folder.mkdir(parents=True)
        shutil.copy(ENVIRONMENT / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION", folder)
        shutil.copy(texts_in(record_of("ld_impl_linux-64")) / "COPYING3", folder)
    else:
        shutil.copytree(texts_in(record), folder)
    return f"{package} {record['version']}: {record['license']}\n"


def copy_nanobind(folder: Path) -> str:
    nanobind = importlib.metadata.distribution("nanobind")
    header = nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h").read_text()
    first_comment = header[: header.index("*/") + 2]
    folder.mkdir()
    (folder / "LICENSE").write_text(str(nanobind.read_text("licenses/LICENSE")))
    (folder / "LICENSE.robin_map").write_text(first_comment)
    return f"nanobind {nanobind.version}: BSD-3-Clause, with robin_map: MIT\n"


def collect(folder: Path) -> None:
    packages = sorted([*SHARED.values(), *COMPILED_IN])
    lines = [copy_package(package, folder / package) for package in packages]
    lines.append(copy_nanobind(folder / "nanobind"))
    (folder / "README").write_text(PREFACE + "".join(lines))


def require_for_libraries_in(wheel: Path) -> None:
    for library in zipfile.Path(wheel, "attncheck.libs/").iterdir():
        if library.name.partition("-")[0] not in SHARED:
            sys.exit(f"{library.name} is bundled without its licence: add it to {__file__}")
