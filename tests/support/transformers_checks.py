"""Holding a transformers model on warpmax against the same model on "eager"."""

import torch


def results(model, inputs, unpadded=None):
    """The logits at unpadded positions, and the gradients of a loss over those."""
    logits = model(**inputs).logits
    logits = (logits if unpadded is None else logits[unpadded.bool()]).flatten(0, -2)
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    loss = torch.nn.functional.cross_entropy(logits.float(), labels)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return logits.detach(), dict(zip(parameters, gradients, strict=True))


def assert_same_results(got, want):
    """To fp32's rounding through a whole model, measured by each tensor's largest value."""
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=2e-5 * want[0].abs().max().item())
    # Some gradients, such as that of a key's bias, are 0 but for the rounding of larger terms.
    largest = {name: gradient.abs().max() for name, gradient in want[1].items()}
    floor = 1e-6 * max(largest.values())
    for name, gradient in want[1].items():
        assert (got[1][name] - gradient).abs().max() <= 2e-4 * largest[name] + floor, name


def assert_like_eager(ours, eager, inputs, unpadded=None):
    assert_same_results(results(ours, inputs, unpadded), results(eager, inputs, unpadded))


def assert_no_matrices(calls):
    """No call was given a mask with a row for each query."""
    assert all(call.hide is None or call.hide.shape[2] == 1 for call in calls)
