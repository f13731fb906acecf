"""How the kernels are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])
# One row of an array whose dtype is in `layout`.
Row = Any

_KERNEL_FILES = ("tuning.py", "layout.py", "sites.py", "survey.py", "greedy.py", "anneal.py", "search.py")


def kernel(function: F) -> F:
    """Kernels allocate nothing, so they do without reference counts, which would double their time."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(function, _nrt=False, error_model="numpy", **options))


def entry_point(function: F) -> F:
    return cast(F, numba.njit(function, _nrt=False, error_model="numpy", cache=True, nogil=True))


def source_digest(*others: str) -> int:
    """Numba's cache watches only an entry point's own file, and what its closure holds."""
    return zlib.crc32(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in _KERNEL_FILES + others)
    )
