"""The module for Megatron's `core_attention` slot. Megatron is imported only once one is built."""

import contextlib
import enum
import functools
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._ops.attention import forward
from .._ops.options import Arguments
from . import _context_parallel, _layouts
from ._masks import is_causal, mask_type_name, split_mask, window_of


class DotProductAttention(torch.nn.Module):
    """Flash attention in the place of Megatron's class of this name, or Transformer Engine's.

    It takes their arguments and has the stock class's `state_dict` keys. In a layer spec:

        spec.submodules.self_attention.submodules.core_attention = DotProductAttention

    The mask type, the caller's mask, the window, softcap, sink and bias all apply together.

    Example:
        >>> from megatron.core.transformer import TransformerConfig
        >>> config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
        >>> layer = warpmax.megatron.DotProductAttention(config, 1, "causal", "self").eval()
        >>> q = k = torch.zeros(2, 1, 1, 4)
        >>> layer(q, k, torch.tensor([2.0, 4.0]).view(2, 1, 1, 1), None).flatten()
        tensor([2., 3.])
    """

    # For modules that were pickled without these.
    cp_group: Any = None
    cp_comm_type: str | None = None
    # Each head's largest since Megatron's QK-clip, or its log, last took it.
    current_max_attn_logits: Tensor | None = None

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: enum.Enum | str,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        *,
        k_channels: int | None = None,
        v_channels: int | None = None,
    ) -> None:
        from megatron.core import parallel_state
        from megatron.core.transformer.utils import is_layer_window_attention

        super().__init__()
        if getattr(config, "fp8_dot_product_attention", False):
            raise ValueError("config.fp8_dot_product_attention is on; warpmax has no fp8 kernels")
        mask_type_name(attn_mask_type)

        self.config = config
        self.layer_number = max(1, layer_number)
        self.attn_mask_type = attn_mask_type
        self.attention_type = attention_type
        if pg_collection is None:
            self.tp_group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
        else:
            self.tp_group = pg_collection.tp
        self.cp_group = _context_parallel.configured_group(config, pg_collection)
        self.cp_comm_type = cp_comm_type
        if self.cp_group is not None:
            _context_parallel.exchange_of(cp_comm_type)
        # Query-key layer scaling divides by the layer's number and multiplies back, to keep fp16
        # scores in range. Ours are fp32, so it has nothing to do.
        if softmax_scale is None:
            softmax_scale = (k_channels or config.kv_channels) ** -0.5
        self.softmax_scale = softmax_scale
        self.softcap = getattr(config, "attn_logit_softcapping", None)
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        self.window_size = config.window_size if windowed else None
        # A module, as in the stock class, so that code which looks for dropout finds it.
        self.attention_dropout = torch.nn.Dropout(
            config.attention_dropout if attention_dropout is None else attention_dropout
        )
        self.softmax_offset = _make_sink(config, self.tp_group)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None,
        attn_mask_type: enum.Enum | str | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """From `[S, B, H, D]` to `[S, B, H * Dv]`, or packed, from `[T, H, D]` to `[T, H * Dv]`.

        Args:
            attention_mask: True = hidden, broadcast to `[B, H, Sq, Sk]`; or the padding of the
                queries and of the keys, `[B, 1, 1, Sq]` and `[B, 1, 1, Sk]`. With context
                parallelism it spans this rank's queries and the whole sequence's keys.
            attn_mask_type: The constructor's if None.
            attention_bias: Added to the scaled scores.
            packed_seq_params: Its offsets take the place of `attention_mask`.
        """
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        dropout, sink = self.attention_dropout, self.softmax_offset
        dropout_p = dropout.p if dropout.training else 0.0
        options: dict[str, Any] = {
            "scale": self.softmax_scale,
            "causal": is_causal(mask_type),
            "window": window_of(self.window_size),
            "softcap": self.softcap,
            "sink": None if sink is None else sink.to(query.device),
            "dropout_p": dropout_p,
            "deterministic": bool(self.config.deterministic_mode),
        }
        group = _context_parallel.group_of_call(self.cp_group, packed_seq_params)
        with self._dropout_generator(query) if dropout_p else contextlib.nullcontext():
            if _is_packed(packed_seq_params):
                if attention_bias is not None:
                    raise ValueError("attention_bias got a tensor; packed sequences take none")
                if attention_mask is not None and mask_type_name(mask_type) == "arbitrary":
                    raise ValueError("attention_mask is arbitrary; packed sequences take none")
                if group is not None and self.attention_type != "self":
                    raise ValueError("packed cross-attention takes no context parallelism")
                ranks = 1 if group is None else group.size()
                attend = functools.partial(self._attend, group, query, None)
                return _layouts.packed(
                    attend, query, key, value, packed_seq_params, ranks, **options
                )
            padded_queries, hide = split_mask(attention_mask)
            attend = functools.partial(self._attend, group, query, padded_queries)
            out = _layouts.sequence_first(
                attend, query, key, value, hide, attention_bias, **options
            )
        return out if padded_queries is None else _layouts.zero_padding(out, padded_queries)

    def _attend(
        self,
        group: Any,
        query: Tensor,
        padded_queries: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Arguments,
        ragged: Arguments,
        deterministic: bool,
    ) -> Tensor:
        """`query` is as Megatron gave it, and `q` in the layout of the call."""
        config = self.config
        invariant = bool(getattr(config, "batch_invariant_mode", False))
        clips = any(getattr(config, name, False) for name in ("qk_clip", "log_max_attention_logit"))
        call = q, k, v, options, ragged | _attention.flags(invariant, clips), deterministic
        if group is None:
            results = forward(_attention.read_arguments(*call, False))
        elif invariant:
            raise ValueError(
                "config.batch_invariant_mode is on, and warpmax cannot serve it with context "
                "parallelism: the order of its sums then depends on the ranks"
            )
        else:
            results = _context_parallel.attend(*call, group, config, self.cp_comm_type)
        if clips:
            rows = results["row_maxima"].reshape(*query.shape[1:-1], len(query))
            if padded_queries is not None:
                _layouts.check_padding(padded_queries, query)
                rows = rows.masked_fill(padded_queries.bool()[:, 0], -torch.inf)
            # Megatron takes a root of its threshold over this, which has to be positive.
            largest = _attention.max_logit(rows).clamp(min=torch.finfo(torch.float32).tiny)
            so_far = self.current_max_attn_logits
            self.current_max_attn_logits = largest if so_far is None else largest.maximum(so_far)
        return results["out"]

    def _dropout_generator(self, query: Tensor) -> contextlib.AbstractContextManager[object]:
        """The stock class's choice: the generator that differs between tensor-parallel ranks."""
        from megatron.core import tensor_parallel

        tracker = tensor_parallel.get_cuda_rng_tracker()
        if self.config.sequence_parallel or not (query.is_cuda or tracker.is_initialized()):
            return contextlib.nullcontext()
        return tracker.fork()

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """For Megatron's distributed checkpoints: a learnable sink is split by head."""
        from megatron.core.transformer import utils

        return utils.make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )


def _make_sink(config: Any, tp_group: Any) -> Tensor | None:
    """Made where and how the stock class makes it, so that one seed gives both the same model."""
    from megatron.core import tensor_parallel, utils

    if config.softmax_type == "vanilla":
        return None
    if config.softmax_type not in ("off-by-one", "learnable"):
        raise ValueError(
            f"config.softmax_type got {config.softmax_type!r}; "
            "it takes 'vanilla', 'off-by-one' or 'learnable'"
        )
    ranks = config.tensor_model_parallel_size if tp_group is None else tp_group.size()
    sink = torch.zeros(
        utils.divide(config.num_attention_heads, ranks),
        dtype=config.params_dtype,
        device=torch.cuda.current_device() if torch.cuda.is_available() else "cpu",
    )
    if config.softmax_type == "off-by-one":
        return sink
    sink = torch.nn.Parameter(sink)
    if config.perform_initialization:
        config.init_method(sink)
    tensor_parallel.set_tensor_model_parallel_attributes(sink, True, 0, 1)
    return sink


def _is_packed(params: Any) -> bool:
    if params is None:
        return False
    if params.qkv_format == "thd":
        return True
    has_offsets = params.cu_seqlens_q is not None or params.cu_seqlens_kv is not None
    if has_offsets or params.qkv_format not in (None, "sbhd"):
        raise ValueError(
            f"packed_seq_params.qkv_format got {params.qkv_format!r}; "
            "it takes 'thd', or 'sbhd' without offsets"
        )
    return False
