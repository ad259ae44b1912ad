"""`patch()`. It changes the whole process, so each case has its own."""

import importlib.util
import os
import py_compile
import subprocess
import sys
import textwrap

import pytest

needs_megatron = pytest.mark.skipif(
    not importlib.util.find_spec("megatron"), reason="needs megatron-core"
)


def run(program, first_on_path=None):
    path = os.pathsep.join(map(str, [*filter(None, [first_on_path]), *sys.path]))
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_megatron
def test_before_megatron_is_imported():
    output = run("""
        import inspect, sys, warpmax.megatron as ours
        report = ours.patch()
        assert not any(name.startswith("megatron") for name in sys.modules)
        assert "megatron.core.fusions.fused_softmax" in report.on_import
        hooks = list(sys.meta_path)
        ours.patch(verbose=False)
        assert sys.meta_path == hooks

        from megatron.core.fusions import fused_softmax
        from megatron.core.transformer import dot_product_attention
        assert dot_product_attention.FusedScaleMaskSoftmax is ours.FusedScaleMaskSoftmax
        assert fused_softmax.ScaledMaskedSoftmax is ours.ScaledMaskedSoftmax
        assert "class SoftmaxOne" in inspect.getsource(fused_softmax)
    """)
    assert output.count("cannot reach") == 1
    assert "Transformer Engine layers" in output
    assert "models already built" in output


@needs_megatron
def test_after_megatron_is_imported():
    output = run("""
        import torch, warpmax.megatron as ours
        from megatron.core.fusions.fused_softmax import AttnMaskType, FusedScaleMaskSoftmax
        from megatron.core.transformer import dot_product_attention
        class Earlier(FusedScaleMaskSoftmax):
            pass

        assert ours.patch().replaced
        assert dot_product_attention.FusedScaleMaskSoftmax is ours.FusedScaleMaskSoftmax
        assert FusedScaleMaskSoftmax is ours.FusedScaleMaskSoftmax
        assert not ours.patch(verbose=False).replaced

        earlier = Earlier(True, False, AttnMaskType.causal, True, None, True, None)
        y = earlier(torch.zeros(2, 2, 32, 32).half(), None)
        assert y[0, 0, 1, :3].tolist() == [0.5, 0.5, 0]
    """)
    assert "megatron.core.transformer.dot_product_attention.FusedScaleMaskSoftmax" in output


@pytest.mark.parametrize("imported", [False, True])
def test_takes_over_from_an_installed_apex(tmp_path, imported):
    source = tmp_path / "source.py"
    source.write_text("forward = 'Apex'")
    py_compile.compile(source, tmp_path / "scaled_masked_softmax_cuda.pyc")
    output = run(
        f"""
        import warpmax
        if {imported}:
            import scaled_masked_softmax_cuda
            assert scaled_masked_softmax_cuda.forward == "Apex"
        warpmax.megatron.patch()
        if not {imported}:
            import scaled_masked_softmax_cuda
        assert scaled_masked_softmax_cuda.forward is warpmax.raw.scaled_masked_softmax_forward
        assert not warpmax.megatron.patch(verbose=False).replaced
        """,
        tmp_path,
    )
    assert f"scaled_masked_softmax_cuda, which was {tmp_path}" in output


def test_leaves_a_class_with_another_constructor_and_says_so(tmp_path):
    package = tmp_path / "megatron" / "model"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "fused_softmax.py").write_text(
        "class ScaledMaskedSoftmax: pass\n"
        "class FusedScaleMaskSoftmax:\n    def __init__(self, fusion_type): pass\n"
    )
    output = run(
        """
        import warpmax.megatron as ours
        from megatron.model import fused_softmax
        ours.patch()
        assert fused_softmax.ScaledMaskedSoftmax is ours.ScaledMaskedSoftmax
        assert fused_softmax.FusedScaleMaskSoftmax is not ours.FusedScaleMaskSoftmax
        """,
        tmp_path,
    )
    assert "FusedScaleMaskSoftmax, whose constructor is not Megatron's" in output
