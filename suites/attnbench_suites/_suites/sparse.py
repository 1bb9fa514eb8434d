"""How much faster are the native block-sparse kernels than PyTorch's best, in prefill and decode?

On a GPU, decode also gets `read`: a cold read of as many bytes as its lists name.
"""

import attnbench
from attnbench_kernels.cache import Storage
from attnbench_suites._arms.limits import read_arm
from attnbench_suites._arms.paged import PagedArms
from attnbench_suites._traffic.sparse import default_cells, sparse_case


@attnbench.suite(cells=default_cells, layout=["HND"])
def sparse(
    phase: str,
    storage: str,
    batch: int,
    context: int,
    shared: int,
    top: int,
    layout: str,
    device: str,
) -> attnbench.Comparison:
    case = sparse_case(phase, storage, batch, context, shared, top, layout)
    cell = PagedArms(case, device)
    arms = {name: cell.arm(backend=name) for name in ("fallback", "native")}
    if phase != "decode" or device == "cpu":
        return cell.compare(arms)
    rows = batch * min(top, -(-context // case.page)) * case.page * case.kv_heads
    read = read_arm(2 * rows * Storage(storage).row_bytes(case.qk_dim), device)
    return cell.compare({**arms, "read": read}, limit="read")
