"""The ops behind the losses, with their vmap rule.

With `u = score - max`, they give each token's `max`, which has no derivative, `weight_sum` of
`exp(u)`, `target_score`, and if asked `score_sum` of `class_weight * u` and `moment` of
`exp(u) * u`. An ignored token's are all 0. The backward ops take the gradients under those names.
"""

from . import vmap
from .op import Op, Results
from .options import Arguments

SUMS = Op("token_sums")
BACKWARD = Op("token_sums_backward")
BACKWARD_IN_PLACE = Op("token_sums_backward_")


def _mapped(samples: int, arguments: Arguments, dims: vmap.Dims) -> Results:
    if "class_weight" in dims:
        return vmap.by_loop(SUMS, samples, arguments, dims)
    tokens = {
        name: vmap.samples_first(arguments, name, dims, samples) for name in ("logits", "target")
    }
    return SUMS.dispatch(arguments | tokens)


vmap.register(SUMS, _mapped)
