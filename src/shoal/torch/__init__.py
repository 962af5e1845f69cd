"""The torch.distributed backend. `import torch` imports this package, so it must not import torch or NumPy itself."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def empty(*size: int | Sequence[int], dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """Return an uninitialized CPU tensor that the ranks on this host read without a copy. This is not a collective.

    `size` and `dtype` are those of `torch.empty`. Raise `RuntimeError` if no shoal group is open, and `MemoryError` if
    the tensor exceeds the available memory.
    """
    import torch

    from shoal.torch.groups import get_default_communicator

    template = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    if not template.numel():
        return torch.empty_like(template, device="cpu")
    memory = get_default_communicator().allocate(template.nbytes)
    return torch.from_numpy(memory).view(template.dtype).view(template.shape)
