"""Tells a kernel that needs what this machine lacks from one that is wrong."""

import re
import traceback

import torch

# In the message of an error, or in the line that raised it, such as `assert q.is_cuda`.
_NEEDS_GPU = re.compile(r"cuda|nvidia|\bgpu|\bhip\b|rocm|active drivers", re.IGNORECASE)
# PyTorch's extension builder and Triton's launcher say these.
_NEEDS_COMPILER = re.compile(
    r"CUDA_HOME|Ninja is required|find (a )?C(\+\+)? compiler|No working C\+\+ compiler"
    r"|(nvcc|c\+\+|g\+\+|gcc|cc)'?: (command )?not found|No such file or directory: '(nvcc|c\+\+)'"
)


def what_is_absent(error: BaseException) -> str | None:
    """A kernel gains nothing by pretending: the verdict is then inconclusive at best."""
    frames = traceback.extract_tb(error.__traceback__)
    text = f"{error}\n{frames[-1].line if frames else ''}"
    if isinstance(error, ModuleNotFoundError):
        return f"it needs the module {error.name}, which is not installed"
    if _NEEDS_COMPILER.search(text):
        return "it needs a compiler that is not installed"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "it needs more memory than there is"
    if not torch.cuda.is_available() and _NEEDS_GPU.search(text):
        return "it needs a GPU, and there is none"
    return None
