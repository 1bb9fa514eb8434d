"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from attnbench_suites._decoder.sequence import PAGE
from attnbench_suites._server.completions import Answer
from attnbench_suites._server.metrics import MEDIA_TYPE, metrics_page
from attnbench_suites._server.protocol import Refusal, parse
from attnbench_suites._server.scheduler import Scheduler

# A body may take this much for every token of the budget, and this much besides. Prose takes 4
# bytes a token, and indented ids about 12.
_BYTES_PER_TOKEN, _SPARE_BYTES = 32, 2**16


def create_app(scheduler: Scheduler) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        scheduler.start()
        yield
        scheduler.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    watchers: set[asyncio.Task[None]] = set()  # the loop alone would let them be collected

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse(refusal.body, refusal.status)

    @app.exception_handler(404)
    async def lost(request: Request, _: Exception) -> Response:
        message = "there is no such route; post a plain prompt to /v1/completions (chat has none)"
        return await refuse(request, Refusal(message, status=404))

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not scheduler.alive:
            raise Refusal("the scheduler has stopped; restart the server", status=503)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(metrics_page(scheduler), media_type=MEDIA_TYPE)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        name = scheduler.engine.source.model.name
        model = {"id": name, "object": "model", "created": 0, "owned_by": "attnbench"}
        return {"object": "list", "data": [model | {"max_model_len": scheduler.blocks * PAGE}]}

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        asked = parse(await _body(request, scheduler.blocks))
        # In a thread, since tokenising a long prompt would stall the other streams.
        answer = await asyncio.to_thread(Answer, asked, scheduler, asyncio.get_running_loop())
        watcher = asyncio.create_task(_drop_on_disconnect(request, answer))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        if asked.stream:
            return StreamingResponse(answer.stream(), media_type="text/event-stream")
        return JSONResponse(await answer.whole())

    return app


async def _body(request: Request, blocks: int) -> bytes:
    limit = blocks * PAGE * _BYTES_PER_TOKEN + _SPARE_BYTES
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise Refusal(
                    f"the request is over {limit:,} bytes, more than the budget of {blocks} blocks "
                    "could hold; send a shorter prompt, or serve with more --blocks",
                    status=413,
                )
    except ClientDisconnect:
        raise Refusal("the body was cut short") from None
    return bytes(body)


async def _drop_on_disconnect(request: Request, answer: Answer) -> None:
    """The server reports a finished response as a disconnect too, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    answer.drop()
