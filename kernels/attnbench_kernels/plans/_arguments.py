"""Checks a call's arguments, since a plan reads raw pointers and trusts its key."""

import torch

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_tensors(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if (
        not len(q_shape) == len(k_shape) == len(v_shape) == 4
        or k_shape[:3] != v_shape[:3]
        or (q_shape[0], q_shape[3]) != (k_shape[0], k_shape[3])
        or not k_shape[1]
        or q_shape[2] % k_shape[1]
    ):
        raise ValueError(
            f"q {list(q_shape)}, k {list(k_shape)} and v {list(v_shape)} do not fit; pass q as "
            "[batch, width, q_heads, dim], and k and v as [batch, kv_heads, keys, dim] with "
            "kv_heads dividing q_heads"
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise ValueError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; convert them to one of f16, bf16, "
            "f32 and f64"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}; use one device")
    if sinks is not None and (sinks.shape != q_shape[2:3] or sinks.device != q.device):
        raise ValueError(
            f"sinks is {list(sinks.shape)} on {sinks.device}; pass one logit per query head, "
            f"[{q_shape[2]}] on {q.device}"
        )


def check_lengths(lengths: torch.Tensor | int | None, k: torch.Tensor) -> None:
    batch, _, slots, _ = k.shape
    if isinstance(lengths, torch.Tensor):
        whole = lengths.dtype in (torch.int32, torch.int64)
        if not whole or lengths.shape != (batch,) or lengths.device != k.device:
            raise ValueError(
                f"lengths is {list(lengths.shape)} {lengths.dtype} on {lengths.device}; pass "
                f"[{batch}] int32 on {k.device}, or one int for all sequences"
            )
        # Reading a GPU tensor would stall the stream, so there the values are the caller's to keep.
        values = lengths.tolist() if lengths.is_cpu else []
    elif lengths is None or isinstance(lengths, int):
        values = [lengths or 0]
    else:
        raise ValueError(f"lengths is a {type(lengths).__name__}; pass an int or an int32 tensor")
    for length in values:
        if not 0 <= length <= slots:
            raise ValueError(f"a length of {length} is outside the 0 to {slots} keys that k holds")
