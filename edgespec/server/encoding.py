"""One request to embed or to rerank."""

import asyncio
from collections.abc import Callable

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from edgespec.server.dialects.embeddings import EncodingBody
from edgespec.server.dialects.writing import Json
from edgespec.server.exchange import BaseExchange, Service
from edgespec.server.failures import Failure
from edgespec.server.models import public_name
from edgespec.session.results import Stats


class EncodingExchange(BaseExchange):
    def __init__(
        self,
        service: Service,
        route: str,
        body: EncodingBody,
        model: str,
        spell: Callable[[Failure], Json],
        keep_alive: float | None = None,
    ) -> None:
        super().__init__(service, route, spell, streams=False)
        self._body, self._model, self._keep_alive = body, model, keep_alive
        self._written = ""

    async def _work(self) -> None:
        async with self._service.models.using(self._model, self._keep_alive) as model:
            job = await run_in_threadpool(self._body.submit, model)  # a cancel waits for that
            try:
                result = await asyncio.wrap_future(job.future)
            finally:
                job.future.cancel()
        self._stats[0] = Stats(prompt_tokens=job.tokens)
        # For a million floats `json` would hold the GIL, and so every stream, many times as long.
        self._written = await run_in_threadpool(
            lambda: to_json(self._body.answer(public_name(self._model), result, job.tokens)).decode()
        )

    def _rest(self) -> str:
        return self._written
