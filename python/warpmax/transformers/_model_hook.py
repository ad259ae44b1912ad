"""What happens when a model chooses warpmax, for which transformers has no registry."""

import functools
from typing import Any

from transformers import PreTrainedModel

from ._sentences import allow_unpadding
from ._towers import pack_windows


@functools.cache
def install() -> None:
    """Every model and tower asks this method, when it is built and when it switches."""
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        implementation = check(model, *arguments, **keywords)
        if implementation == "warpmax":
            pack_windows(type(model))
            allow_unpadding()
        return implementation

    PreTrainedModel.get_correct_attn_implementation = checked
