"""How much faster are the native block-sparse kernels than PyTorch's best, in prefill and decode?

On a GPU, decode also gets `read`: a cold read of the bytes that its lists name, each once.
"""

import attnbench
from attnbench_suites._arms.limits import read_arm
from attnbench_suites._arms.paged import PagedArms
from attnbench_suites._traffic.sparse import default_cells, listed_bytes, sparse_case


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
    read = attnbench.Lazy(lambda: read_arm(listed_bytes(case, cell.inputs), device).build())
    return cell.compare({**arms, "read": read}, limit="read")
