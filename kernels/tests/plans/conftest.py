import pytest
import torch

from attnbench import Expected


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        pytest.importorskip("cudnn", reason="needs the cuDNN frontend")
    return request.param


@pytest.fixture
def tensors(device):
    """Makes q, k and v in the type that the device's plans are usually run in."""

    def make(width=4, slots=512, batch=2, heads=(4, 2), dims=(64, 64)):
        generator = torch.Generator().manual_seed(0)
        shapes = [
            (batch, width, heads[0], dims[0]),
            (batch, heads[1], slots, dims[0]),
            (batch, heads[1], slots, dims[1]),
        ]
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]

    return make


def _row_by_row(dtype, q, k, v, lengths, scale=None, window=None, sinks=None, softcap=None):
    batch, width, q_heads, dim = q.shape
    q, k, v = (x.cpu().to(dtype) for x in (q, k, v))
    k, v = (x.repeat_interleave(q_heads // x.shape[1], dim=1) for x in (k, v))
    out = q.new_zeros(batch, width, q_heads, v.shape[3])
    for b in range(batch):
        for row in range(width):
            end = lengths[b] - width + row + 1
            if end < 1:
                continue
            seen = slice(max(0, end - window) if window else 0, end)
            scores = torch.einsum("hd,hkd->hk", q[b, row], k[b, :, seen]) * (scale or dim**-0.5)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            sink = torch.full([q_heads], -torch.inf) if sinks is None else sinks.cpu()
            weights = torch.cat([scores, sink[:, None].to(dtype)], 1).softmax(1)[:, :-1]
            out[b, row] = torch.einsum("hk,hkd->hd", weights, v[b, :, seen])
    return out


@pytest.fixture
def check():
    """Asserts that an output is the attention of q over each sequence's first `lengths` keys."""

    def against_reference(out, q, k, v, lengths, **options):
        lengths = [lengths] * len(q) if isinstance(lengths, int) else lengths
        exact, plain = (
            _row_by_row(t, q, k, v, lengths, **options) for t in (torch.float64, q.dtype)
        )
        assert out.dtype == q.dtype
        assert Expected(exact, plain).mismatch(out) is None

    return against_reference
