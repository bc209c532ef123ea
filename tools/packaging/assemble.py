"""Makes the portable wheel out of the plain ones that tools/wheel has built, in its environment.

Usage: assemble.py PLAIN_WHEELS DESTINATION
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import licences
import old_runtime

PLATFORM = "manylinux_2_28_x86_64"
OLDEST_PYTHON = "cp310"
LARGEST_SIZE = 60 * 10**6


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def only(folder: Path, pattern: str = "*") -> Path:
    [path] = folder.glob(pattern)
    return path


def merge(plain: Path, folder: Path) -> Path:
    """Unpacks the abi3 wheel, and adds the others' modules, which their Pythons look for first."""
    run("wheel", "unpack", only(plain, "*-abi3-*.whl"), "--dest", folder)
    tree = only(folder)
    for wheel in plain.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            modules = [name for name in archive.namelist() if "/_native.cpython-" in name]
            archive.extractall(tree, modules)
    return tree


def main(plain: Path, destination: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unpacked, packed, libraries, repaired = (
            Path(tempfile.mkdtemp(dir=scratch)) for _ in range(4)
        )
        tree = merge(plain, unpacked)
        # These paths lead to the environment, whose libraries would win over the adapted copies.
        for binary in (tree / "attncheck/bin/attncheck", *tree.glob("attncheck/*.so")):
            run("patchelf", "--remove-rpath", binary)
        licences.collect(only(tree, "*.dist-info") / "licenses")
        run("wheel", "pack", tree, "--dest-dir", packed)
        run("wheel", "tags", "--remove", "--python-tag", OLDEST_PYTHON, only(packed))

        environment = Path(sys.prefix, "lib")
        old_runtime.adapt_libraries(environment, libraries)
        policy = ["--plat", PLATFORM, "--only-plat", "--ldpaths", f"{libraries}:{environment}"]
        run("auditwheel", "repair", *policy, "--wheel-dir", repaired, only(packed))

        wheel = only(repaired)
        licences.require_for_libraries_in(wheel)
        size = wheel.stat().st_size
        if size >= LARGEST_SIZE:
            sys.exit(f"the wheel has {size} bytes, and the limit is {LARGEST_SIZE}")
        print(f"{shutil.copy(wheel, destination)}: {size / 10**6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
