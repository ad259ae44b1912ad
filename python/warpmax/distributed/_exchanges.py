"""The exchanges that move keys and values, and leave queries where they are.

Each lets a pass visit the keys of the other ranks. If the visits give gradients, it takes those to
the keys' owners and returns their sums. Gradients travel as the kernels gave them, and are added
up in the working type, so no partial sum is rounded on its way.
"""

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from .._arguments import working_type
from ._passes import Backward, Forward


class _Transfer:
    """Starts to send tensors `hop` ranks onward, and to receive those from `hop` ranks back."""

    def __init__(self, tensors: list[Tensor], hop: int, group: ProcessGroup) -> None:
        onward, back = ((group.rank() + step) % group.size() for step in (hop, -hop))
        self._sent = tensors
        self._received = [torch.empty_like(tensor) for tensor in tensors]
        sends = [distributed.P2POp(distributed.isend, t, None, group, 0, onward) for t in tensors]
        receives = [
            distributed.P2POp(distributed.irecv, t, None, group, 0, back) for t in self._received
        ]
        self._requests = distributed.batch_isend_irecv(sends + receives)

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received

    def add_to(self, sums: list[Tensor]) -> None:
        for total, share in zip(sums, self.wait(), strict=True):
            total.add_(share)


def ring(work: Forward | Backward, k: Tensor, v: Tensor, group: ProcessGroup) -> list[Tensor]:
    """At each step a rank's own keys go one place further round the ring, while kernels run.

    Nothing is passed on, so a step that no rank needs is left out. All ranks take part in the
    others, since NCCL asks that of a group's first transfer.
    """
    rank, ranks = group.rank(), group.size()
    own = [k.contiguous(), v.contiguous()]
    hops = [
        hop
        for hop in range(ranks)
        if any(work.plan.sees(other, (other - hop) % ranks) for other in reversed(range(ranks)))
    ]
    arriving = returning = None
    sums: list[Tensor] = []
    for hop, next_hop in zip(hops, [*hops[1:], None], strict=True):
        keys = own if arriving is None else arriving.wait()
        arriving = None if next_hop is None else _Transfer(own, next_hop, group)
        shares = work.visit((rank - hop) % ranks, *keys)
        if returning is not None:
            returning.add_to(sums)
        if shares is not None and hop == 0:
            sums = [share.to(working_type(share)) for share in shares]
        elif shares is not None:
            returning = _Transfer(shares, -hop, group)
    if returning is not None:
        returning.add_to(sums)
    return sums


def all_gather(work: Forward | Backward, k: Tensor, v: Tensor, group: ProcessGroup) -> list[Tensor]:
    """One collective brings all keys, while the rank visits its own."""
    rank, ranks = group.rank(), group.size()
    own = [k.contiguous(), v.contiguous()]
    gathered = [tensor.new_empty((ranks, *tensor.shape)) for tensor in own]
    requests = [
        distributed.all_gather_into_tensor(every.flatten(0, 1), mine, group, async_op=True)
        for every, mine in zip(gathered, own, strict=True)
    ]
    for source in (rank, *range(rank), *range(rank + 1, ranks)):
        shares = work.visit(source, *(own if source == rank else [t[source] for t in gathered]))
        while requests:
            requests.pop().wait()
        if shares is not None:  # they take the place of the keys, which are done with
            for every, share in zip(gathered, shares, strict=True):
                every[source] = share
    if shares is None:
        return []
    sums = []
    for every in gathered:
        received = torch.empty_like(every)
        distributed.all_to_all_single(received, every, group=group)
        sums.append(received.sum(0, dtype=working_type(received)))
    return sums


EXCHANGES = {"ring": ring, "all_gather": all_gather}
