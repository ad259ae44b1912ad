"""`DotProductAttention` on several context ranks against one. Each `check_` runs on all ranks."""

import pytest
import torch
from split_sequences import held_tokens
from torch import distributed
from torch.testing import assert_close

from warpmax.megatron import DotProductAttention

models = pytest.importorskip("benchmarks.training.megatron_models")
PackedSeqParams = pytest.importorskip("megatron.core.packed_seq_params").PackedSeqParams
utils = pytest.importorskip("megatron.core.utils")
state = models.parallel_state

VOCABULARY, LENGTH = 64, 24
SIZES = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4}
COMM_TYPES = ["p2p", "all_gather", "a2a"]


def losses_of_training(mesh, tensor_ranks, context_ranks, with_mask):
    """A GPT whose layers each take another exchange. Megatron cuts the batch."""
    device = mesh.device_type
    sizes = {"tensor_model_parallel_size": tensor_ranks, "context_parallel_size": context_ranks}
    settings = {"num_query_groups": 2, "init_method_std": 0.15, "softmax_type": "learnable"}
    with models.model_parallel(device, **sizes):
        settings |= {
            **SIZES,
            **sizes,
            "cp_comm_type": COMM_TYPES,
            "core_attention": DotProductAttention,
        }
        model = models.build("gpt", VOCABULARY, LENGTH, torch.float32, device, **settings)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        group = state.get_context_parallel_group()
        tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
        batch = {
            "input_ids": tokens.to(device),
            "labels": tokens.roll(-1, 1).to(device),
            "position_ids": torch.arange(LENGTH, device=device).repeat(2, 1),
            "attention_mask": models.causal_mask(2, LENGTH, device) if with_mask else None,
        }
        batch = utils.get_batch_on_this_cp_rank(batch, False, group)
        losses = []
        for _ in range(5):
            loss = model(**batch).sum() / tokens.numel()
            loss.backward()
            losses.append(loss.detach())
            for tensor in [losses[-1], *(weight.grad for weight in model.parameters())]:
                distributed.all_reduce(tensor, group=group)
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses)


def check_training(mesh, tensor_ranks, with_mask):
    want = losses_of_training(mesh, tensor_ranks, 1, with_mask)
    assert want[-1] < 0.8 * want[0]
    assert_close(losses_of_training(mesh, tensor_ranks, 2, with_mask), want, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("tensor_ranks", "with_mask"), [(1, False), (1, True), (2, False)])
def test_gpt_trains_to_the_losses_of_one_rank(ranks, tensor_ranks, with_mask):
    ranks.run(check_training, tensor_ranks, with_mask, count=2 * tensor_ranks)


def layer(context_ranks, comm_type=None, mask_type="causal", kind="self", **settings):
    config = models.TransformerConfig(**SIZES, attention_dropout=0.0)
    vars(config).update(settings, context_parallel_size=context_ranks)
    return DotProductAttention(config, 1, mask_type, kind, cp_comm_type=comm_type)


def compare(whole_call, split_call, leading, held, device):
    """Both calls take q, k and v, whose first dimension is the tokens."""
    tensors = [torch.randn(*leading, h, 8, device=device).double() for h in (4, 2, 2, 4)]

    def differentiated(call, tensors):
        inputs = [t.detach().requires_grad_() for t in tensors[:3]]
        out = call(*inputs)
        return [out, *torch.autograd.grad(out, inputs, tensors[3].flatten(-2))]

    got = differentiated(split_call, [t[held] for t in tensors])
    assert_close(got, [t[held] for t in differentiated(whole_call, tensors)])


def check_layer(mesh, comm_type, layout):
    device, rank = mesh.device_type, mesh.get_rank()
    settings = {"window_size": (7, 0), "attention_cp_layout": layout, "qk_clip": True}
    held = held_tokens(layout, rank, 2, LENGTH)
    hide = torch.rand(3, 1, LENGTH, LENGTH, device=device) < 0.3
    bias = torch.randn(1, 4, LENGTH, LENGTH, device=device)
    slots, lengths = (torch.tensor(t, device=device) for t in ([0, 4, 16, 24], [0, 3, 13, 21]))
    packed = PackedSeqParams("thd", lengths, lengths, slots, slots)
    with models.model_parallel(device, context_parallel_size=2):
        whole, split = layer(1, **settings), layer(2, comm_type, **settings)
        for mask, added in ((None, None), (hide, None), (hide[:, :, :1], None), (None, bias)):
            own = [t if t is None or t.shape[2] == 1 else t[:, :, held] for t in (mask, added)]
            compare(
                lambda *qkv, m=mask, b=added: whole(*qkv, m, attention_bias=b),
                lambda *qkv, own=own: split(*qkv, own[0], attention_bias=own[1]),
                (LENGTH, 3),
                held,
                device,
            )
            largest = split.current_max_attn_logits
            distributed.all_reduce(largest, distributed.ReduceOp.MAX)
            assert_close(largest, whole.current_max_attn_logits)
        # A micro-batch's own group overrides the configured one, both ways.
        dynamic = PackedSeqParams(
            **vars(packed) | {"local_cp_size": 2, "cp_group": mesh.get_group()}
        )
        alone = PackedSeqParams(
            **vars(packed)
            | {"local_cp_size": 1, "cp_group": state.get_tensor_model_parallel_group()}
        )
        held = held_tokens(layout, rank, 2, LENGTH, slots)
        unsplit = layer(1, comm_type, **settings)
        for module, params, own in (
            (split, packed, held),
            (unsplit, dynamic, held),
            (split, alone, ...),
        ):
            compare(
                lambda *qkv: whole(*qkv, None, packed_seq_params=packed),
                lambda *qkv, m=module, p=params: m(*qkv, None, packed_seq_params=p),
                (LENGTH,),
                own,
                device,
            )


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_windows_masks_and_packed_documents(ranks, comm_type, layout):
    ranks.run(check_layer, comm_type, layout)


def check_refusals(mesh):
    q = torch.randn(4, 1, 4, 8, device=mesh.device_type)
    offsets = torch.tensor([0, 8], device=q.device)
    with models.model_parallel(mesh.device_type, context_parallel_size=2):
        with pytest.raises(ValueError, match=r"cp_comm_type got 'a2a\+p2p'"):
            layer(2, "a2a+p2p")
        with pytest.raises(ValueError, match=r"hide got shape \[4, 4\]"):  # for its own keys only
            layer(2)(q, q, q, q.new_zeros(4, 4).bool())
        params = PackedSeqParams("thd", offsets, offsets)
        with pytest.raises(ValueError, match="cross-attention"):
            layer(2, kind="cross")(*[q[:, 0]] * 3, None, packed_seq_params=params)


def test_what_is_not_served_raises(ranks):
    ranks.run(check_refusals)
