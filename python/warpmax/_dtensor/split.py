"""One call's division among the ranks of a device mesh, in DTensor's terms.

An axis is a dimension of the scores, counted from the end. A tensor's `Axes` says which of its own
dimensions lies along each axis; it is whole on every rank along an axis that it lacks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._axes import HEADS

Axes = dict[int, int]


def whole_along(tensor: Tensor, dim: int) -> Tensor:
    assert isinstance(tensor, DTensor)
    placements = [Replicate() if own.is_shard(dim) else own for own in tensor.placements]
    return tensor.redistribute(placements=placements)


class Split:
    """Gives each mesh dimension one of `axes`, or none, so that `tensors` move the least."""

    def __init__(self, tensors: Sequence[Tensor], axes: Axes) -> None:
        sharded = [t for t in tensors if isinstance(t, DTensor)]
        self.mesh = sharded[0].device_mesh
        for tensor in sharded:
            self._check_mesh(tensor)
        heads = sharded[0].shape[axes[HEADS]] if HEADS in axes else 0
        self.axes = [
            _choose([t.placements[i] for t in sharded], axes, heads >= self.mesh.size(i))
            for i in range(self.mesh.ndim)
        ]

    def parts(self, axis: int) -> int:
        count = 1
        for i, chosen in enumerate(self.axes):
            count *= self.mesh.size(i) if chosen == axis else 1
        return count

    def index(self) -> int:
        """Numbers this rank's part. Replicas of a part have one number."""
        index = 0
        for i, chosen in enumerate(self.axes):
            if chosen is not None:
                index = index * self.mesh.size(i) + self.mesh.get_local_rank(i)
        return index

    def local(self, tensor: Tensor, axes: Axes) -> Tensor:
        """This rank's part, differentiably. A plain tensor counts as replicated."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, self._placements({}))
        self._check_mesh(tensor)
        placements = self._placements(axes)
        if tensor.placements != placements:
            tensor = tensor.redistribute(placements=placements)
        # Ranks that use all of a tensor for different parts each hold a summand of its gradient.
        gradient = tuple(
            placement if axis is None or axis in axes else Partial()
            for axis, placement in zip(self.axes, placements, strict=True)
        )
        local = tensor.to_local(grad_placements=gradient)
        if torch.is_grad_enabled() and local.requires_grad and not torch.compiler.is_compiling():
            local.register_hook(_refuse_second_derivative)
        return local

    def join(self, local: Tensor, whole: Tensor, axes: Axes) -> Tensor:
        """The DTensor of these parts. `whole` gives its shape, since parts may be uneven."""
        placements = self._placements(axes)
        return DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def _placements(self, axes: Axes) -> tuple[Placement, ...]:
        return tuple(Shard(axes[axis]) if axis in axes else Replicate() for axis in self.axes)

    def _check_mesh(self, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"one call got DTensors on {self.mesh} and on {tensor.device_mesh}; "
                "it takes one device mesh"
            )


def _refuse_second_derivative(grad: Tensor | None) -> None:
    """The backward pass of `to_local` cuts the graph, which would silently lose terms."""
    if grad is not None and grad.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "warpmax has no second derivative through a DTensor, and so takes no create_graph=True"
        )


def _choose(placements: Sequence[Placement], axes: Axes, enough_heads: bool) -> int | None:
    for placement in placements:
        for axis, dim in axes.items():
            if placement == Shard(dim):
                return axis
    # Whatever else is sharded or partial must move, and an all-to-all is cheaper than a gather.
    replicated = all(placement.is_replicate() for placement in placements)
    return HEADS if enough_heads and not replicated else None
