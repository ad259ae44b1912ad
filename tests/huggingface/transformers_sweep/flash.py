"""transformers' own "flash_attention_2" path without a GPU, to see which documents it parts."""

import contextlib
from unittest import mock

from transformers import modeling_flash_attention_utils as flash_utils

from warpmax import flash_attn


@contextlib.contextmanager
def on_flash_attention_2(model):
    """Only the two kernels are stood in for, by warpmax's functions of the same names.

    Yields the one for documents, as a mock that records its calls.
    """
    varlen = mock.create_autospec(flash_attn.flash_attn_varlen_func)
    varlen.side_effect = flash_attn.flash_attn_varlen_func
    kernels = flash_attn.flash_attn_func, varlen, None
    functions = *kernels, flash_utils._pad_input, flash_utils._unpad_input
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(flash_utils, "_lazy_imports", return_value=functions))
        stack.enter_context(mock.patch.object(flash_utils, "_loaded_implementation", None))
        for config in configs.values():
            name = {"_attn_implementation_internal": "flash_attention_2"}
            stack.enter_context(mock.patch.dict(vars(config), name))
        yield varlen
