"""The page that Prometheus reads, made from the engine's state at each scrape."""

from attnbench_suites._server.scheduler import Scheduler

MEDIA_TYPE = "text/plain; version=0.0.4"


def metrics_page(scheduler: Scheduler) -> str:
    engine = scheduler.engine
    stats = engine.attention.plan_stats()
    calls = {f'{{path="{path}"}}': count for path, count in sorted(engine.paths().items())}
    in_use = scheduler.blocks - engine.cache.free_pages
    families = {
        "attention_calls_total": ("Attention calls, graph replays included.", calls),
        "plan_builds_total": ("Plans built.", {"": stats.builds if stats else 0}),
        "blocks_in_use": ("KV blocks that requests hold.", {"": in_use}),
        "blocks": ("The block budget.", {"": scheduler.blocks}),
        "requests_running": ("Requests that are generating.", {"": scheduler.running}),
        "requests_waiting": ("Requests that wait for a slot or blocks.", {"": scheduler.waiting}),
    }
    lines = []
    for name, (meaning, samples) in families.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP attnbench_{name} {meaning}", f"# TYPE attnbench_{name} {kind}"]
        lines += [f"attnbench_{name}{labels} {value}" for labels, value in samples.items()]
    return "\n".join(lines) + "\n"
