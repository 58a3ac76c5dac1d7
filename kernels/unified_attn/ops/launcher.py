"""Launch a kernel without Triton's per-call bookkeeping, which takes longer than a decode.

Encoders and prefills run eagerly, so that time is paid for every layer.
"""

import gc
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from triton import AsyncCompileMode
from triton.runtime import driver

COMPILERS = 8  # A geometry has about ten kernels.


class Address(int):
    """A tensor as a kernel argument. Triton passes an integer on as it is."""

    tensor: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> Self | None:
        if tensor is None:
            return None
        address = cls(tensor.data_ptr())
        address.tensor = tensor
        return address


class Aligned(Address):
    """An address that is a multiple of 16. Kernels assume nothing about any other."""


@dataclass
class Unaligned:
    """Stands in for a tensor while Triton compiles, so that one kernel serves every slice of it."""

    dtype: torch.dtype

    def data_ptr(self) -> int:
        return 1


def traits(*records: Any) -> tuple[Any, ...]:
    """All of these flat records, dtypes aside, on which Triton could specialise a kernel."""
    return tuple([isinstance(field, Address) or field for record in records for field in record])


class Launcher:
    """Launches the kernels of one geometry on one device."""

    def __init__(self, device: torch.device, direct: bool) -> None:
        self.device = device.index
        # ROCm also specialises on the size of a tensor, and the interpreter compiles nothing.
        self.direct = direct
        self.compiled: dict[Hashable, Any] = {}
        self.only_compiling = False

    @contextmanager
    def compiling_side_by_side(self) -> Iterator[None]:
        """Launches inside run nothing, and compile in threads."""
        self.only_compiling, collecting = True, gc.isenabled()
        # On Python 3.11, `ast.parse` can fail if a collection lets another thread parse.
        gc.disable()
        try:
            with ThreadPoolExecutor(COMPILERS) as pool, AsyncCompileMode(pool):
                yield
        finally:
            self.only_compiling = False
            if collecting:
                gc.enable()

    def __call__(
        self, kernel: Any, variant: Hashable, programs: int, *arguments: Any, **options: Any
    ) -> None:
        """`variant` must differ whenever options, constants or `traits` of arguments do."""
        if self.only_compiling:
            self._compile(kernel, arguments, options)
            return
        if not self.direct:
            kernel[(programs,)](*map(self._for_triton, arguments), **options)
            return
        key = (id(kernel), variant)
        compiled = self.compiled.get(key)
        if compiled is None:
            compiled = self._compile(kernel, arguments, options)
            if compiled is None:  # It was only compiled, for another chip.
                return
            self.compiled[key] = compiled
        run = compiled.run  # This loads the function.
        stream = driver.active.get_current_stream(self.device)
        function, metadata = compiled.function, compiled.packed_metadata
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    def _compile(self, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return kernel.run(*map(self._for_triton, arguments), grid=(1,), warmup=True, **options)

    def _for_triton(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*map(self._for_triton, argument))
        if type(argument) is Address and self.direct:
            return Unaligned(argument.tensor.dtype)
        return argument.tensor if isinstance(argument, Address) else argument
