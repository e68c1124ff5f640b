"""The routes, and the checks that come before them."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec import __version__, limits
from edgespec.server.dialects import ollama_models
from edgespec.server.dialects.chat import ChatBody
from edgespec.server.dialects.completions import CompletionsBody
from edgespec.server.dialects.embeddings import EmbeddingsBody, EncodingBody, RerankBody
from edgespec.server.dialects.messages import CountBody, MessagesBody
from edgespec.server.dialects.messages_writer import anthropic_error
from edgespec.server.dialects.ollama import OllamaBody, OllamaChatBody, OllamaGenerateBody
from edgespec.server.dialects.ollama_embeddings import EmbedBody, OlderEmbedBody, OllamaEncodingBody
from edgespec.server.dialects.ollama_writer import ollama_error
from edgespec.server.dialects.reading import AnyBody, Body, parse
from edgespec.server.dialects.responses import ResponsesBody
from edgespec.server.dialects.responses_store import ResponseStore
from edgespec.server.dialects.tokenizing import DetokenizeBody, TokenizeBody
from edgespec.server.dialects.writing import Json, encoded, openai_error
from edgespec.server.encoding import EncodingExchange
from edgespec.server.exchange import Exchange, RoutedRequest, Service
from edgespec.server.failures import Failure, failure_of
from edgespec.server.guards import Access
from edgespec.server.models import has_owner_or_tag, public_name

UPLOAD_SECONDS = 60.0
_KEYLESS = ("/", "/health")
_UNVERSIONED = (*_KEYLESS, "/metrics", "/tokenize", "/detokenize")
_OLLAMA = "/api/"
_WITH_ID = re.compile(r"(/v1/models|/v1/responses|/api/blobs)/.+")
_UNKNOWN_HOST = "The Host header must be localhost or 127.0.0.1. For another name, start the server with --allow-host."

Handler = Callable[[Request], Awaitable[ASGIApp]]


class Routes:
    """The ASGI application."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access
        self._posts = 0  # that have not ended
        self._table: dict[str, dict[str, Handler]] = {
            "/v1/chat/completions": {"POST": partial(self._generate, ChatBody)},
            "/v1/completions": {"POST": partial(self._generate, CompletionsBody)},
            "/v1/responses": {"POST": partial(self._generate, ResponsesBody)},
            "/v1/responses/{id}": {"GET": self._stored_response, "DELETE": self._delete_response},
            "/v1/messages": {"POST": partial(self._generate, MessagesBody)},
            "/v1/messages/count_tokens": {"POST": self._count_tokens},
            "/v1/embeddings": {"POST": partial(self._encode, EmbeddingsBody)},
            "/v1/rerank": {"POST": partial(self._encode, RerankBody)},
            "/v1/models": {"GET": self._models},
            "/v1/models/{id}": {"GET": self._model},
            "/tokenize": {"POST": partial(self._tokenize, TokenizeBody)},
            "/detokenize": {"POST": partial(self._tokenize, DetokenizeBody)},
            "/api/chat": {"POST": partial(self._ollama_generate, OllamaChatBody)},
            "/api/generate": {"POST": partial(self._ollama_generate, OllamaGenerateBody)},
            "/api/embed": {"POST": partial(self._encode, EmbedBody)},
            "/api/embeddings": {"POST": partial(self._encode, OlderEmbedBody)},
            "/api/tags": {"GET": self._ollama_tags},
            "/api/show": {"POST": self._ollama_show},
            "/api/ps": {"GET": self._ollama_ps},
            "/api/version": {"GET": self._ollama_version},
            "/metrics": {"GET": self._metrics},
            "/health": {"GET": self._health},
            "/": {"GET": self._health},
        }
        self._dispatch_with_cors = CORSMiddleware(
            self._dispatch, access.origins, ["GET", "POST", "DELETE"], ["*"], allow_private_network=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if not self._access.knows_host(request.headers):
            failure = Failure(403, "unknown_host", _UNKNOWN_HOST)
        elif not self._access.allows_origin(request.headers):
            failure = Failure(403, "unknown_origin", "Web pages may not use this server. See --allow-origin.")
        else:
            return await (self._dispatch_with_cors if self._access.origins else self._dispatch)(scope, receive, send)
        return await self._refusal(request, failure)(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        posted = request.method == "POST"
        self._posts += posted
        try:
            await (await self._response(request))(scope, receive, send)
        finally:
            self._posts -= posted

    async def _response(self, request: Request) -> ASGIApp:
        try:
            return await self._handler(request)(request)
        except ClientDisconnect:
            return self._refusal(request, Failure(400, "disconnected", "The body was cut short."))
        except Exception as error:
            return self._refusal(request, failure_of(error, self._service.models.folders))

    def _handler(self, request: Request) -> Handler:
        route = _route(request)
        if route not in _KEYLESS and not self._access.accepts_key(request.headers):
            raise Failure(401, "invalid_api_key", "Send the server's API key as Authorization: Bearer, or x-api-key.")
        if remedy := ollama_models.REFUSALS.get(route):
            raise Failure(501, "unsupported_route", remedy)
        if route not in self._table:
            raise Failure(404, "unknown_route", f"There is no such route. The routes are {', '.join(self._table)}.")
        handlers, method = self._table[route], request.method.replace("HEAD", "GET")
        if method not in handlers:
            raise Failure(405, "wrong_method", f"{route} takes {' or '.join(handlers)}.")
        if method == "POST" and self._posts > (most := limits.LIVE_SEQUENCES + limits.WAITING_REQUESTS):
            raise Failure(429, "rate_limit_exceeded", f"{most:,} requests are open, which is the limit. Try again.")
        return handlers[method]

    def _refusal(self, request: Request, failure: Failure) -> Response:
        route = _route(request)
        if route in self._table:
            self._service.meter.record(route, failure.code, about=failure.param or "")
        else:
            self._service.meter.record("other", failure.code, about=request.scope["path"])
        return _json(_error_format(request)(failure), failure.status, failure.headers)

    def _routed(self, request: Request, model: str, keep_alive: float | None = None) -> RoutedRequest:
        return RoutedRequest(
            route=_route(request),
            model=model,
            error_format=_error_format(request),
            client_key=self._access.client_key(request.headers),
            keep_alive=keep_alive,
        )

    async def _generate(self, kind: type[Body], request: Request) -> ASGIApp:
        body = await _read(kind, request, self._service.responses)
        model = await self._service.models.find(body.model)
        return Exchange(self._service, self._routed(request, model), body)

    async def _encode(self, kind: type[EncodingBody], request: Request) -> ASGIApp:
        body = await _read(kind, request, self._service.responses)
        # One embedder's vectors would spoil an index of another's.
        model = await self._service.models.find(body.model, body.KIND, strict=has_owner_or_tag(body.model))
        keep_alive = body.keep_alive if isinstance(body, OllamaEncodingBody) else None
        return EncodingExchange(self._service, self._routed(request, model, keep_alive), body)

    async def _count_tokens(self, request: Request) -> ASGIApp:
        body, models = await _read(CountBody, request, self._service.responses), self._service.models
        async with models.using(await models.find(body.model)) as session:
            count = await run_in_threadpool(lambda: session.count_tokens(self._service.requests(body, session)[0]))
        return self._answered(request, {"input_tokens": count})

    async def _tokenize(self, kind: type[TokenizeBody | DetokenizeBody], request: Request) -> ASGIApp:
        body: TokenizeBody | DetokenizeBody = await _read(kind, request, self._service.responses)
        async with self._service.models.using(await self._service.models.find(body.model)) as session:
            return self._answered(request, await run_in_threadpool(body.answer, session))

    async def _ollama_generate(self, kind: type[OllamaBody], request: Request) -> ASGIApp:
        body, models = await _read(kind, request, self._service.responses), self._service.models
        if not body.is_empty:
            model = await models.find(body.model)
            return Exchange(self._service, self._routed(request, model, body.keep_alive), body)
        model, writer = await models.find(body.model, kind=None, strict=body.keep_alive == 0), body.writer()
        writer.model = public_name(model)
        if body.keep_alive == 0:
            models.unload(model)
            return self._answered(request, writer.without_reply("unload"))
        async with models.using(model, body.keep_alive):
            return self._answered(request, writer.without_reply("load"))

    async def _ollama_tags(self, request: Request) -> ASGIApp:
        return _json(await run_in_threadpool(ollama_models.tags, self._service.models))

    async def _ollama_show(self, request: Request) -> ASGIApp:
        body, models = await _read(ollama_models.ShowBody, request, self._service.responses), self._service.models
        model = await models.find(body.model or body.name, kind=None)
        return self._answered(request, await run_in_threadpool(ollama_models.show, models, model))

    async def _ollama_ps(self, request: Request) -> ASGIApp:
        return _json(await run_in_threadpool(ollama_models.ps, self._service.models, self._service.models.loaded()))

    async def _ollama_version(self, request: Request) -> ASGIApp:
        return _json(ollama_models.version())

    def _answered(self, request: Request, answer: Json) -> Response:
        self._service.meter.record(_route(request), "ok")
        return _json(answer)

    async def _stored_response(self, request: Request) -> ASGIApp:
        return _json(self._service.responses.response(_id(request)))

    async def _delete_response(self, request: Request) -> ASGIApp:
        response = self._service.responses.response(_id(request), forget=True)
        return _json({"id": response["id"], "object": "response", "deleted": True})

    async def _models(self, request: Request) -> ASGIApp:
        listed = [self._described(model) for model in await run_in_threadpool(self._service.models.listed)]
        ends = {"has_more": False, "first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
        return _json({"object": "list", "data": listed, **ends})

    async def _model(self, request: Request) -> ASGIApp:
        return _json(self._described(await self._service.models.find(_id(request), kind=None)))

    def _described(self, model: str) -> Json:
        """With the fields of both OpenAI and Anthropic. Their dates of release are not known here."""
        name, loaded = public_name(model), self._service.models.pool.loaded.get(model)
        described = {"id": name, "object": "model", "created": 0, "owned_by": "edgespec"}
        described |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        if loaded:
            return described | {"loaded": True, "context_length": loaded.context_length}
        return described | {"loaded": False}

    async def _metrics(self, request: Request) -> ASGIApp:
        body, media_type = self._service.meter.exposition(self._service.models.pool.loaded.values())
        return Response(body, media_type=media_type)

    async def _health(self, request: Request) -> ASGIApp:
        return _json({"status": "ok", "server": "edgespec", "version": __version__})


async def _read(kind: type[AnyBody], request: Request, store: ResponseStore) -> AnyBody:
    too_large = Failure(413, "request_too_large", f"The body is over the limit of {limits.PROMPT_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.PROMPT_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Failure(415, "unsupported_encoding", "Content-Encoding is not supported. Send the body uncompressed.")
    data = bytearray()
    with anyio.move_on_after(UPLOAD_SECONDS) as upload:
        async for piece in request.stream():
            data += piece
            if len(data) > limits.PROMPT_BYTES:
                raise too_large
    if upload.cancelled_caught:
        raise Failure(408, "request_timeout", f"The body did not arrive within {UPLOAD_SECONDS:.0f} seconds.")
    return await run_in_threadpool(parse, kind, data, store)


def _path(request: Request) -> str:
    """With one /v1, whether a client's base URL and its own path together give none, one or two."""
    path = re.sub(r"\A(/+v1)*(/+|\Z)", "/", request.scope["path"].rstrip("/"))
    return path if path in _UNVERSIONED or path.startswith(_OLLAMA) else f"/v1{path}"


def _route(request: Request) -> str:
    path = _path(request)
    return f"{found[1]}/{{id}}" if (found := _WITH_ID.fullmatch(path)) else path


def _id(request: Request) -> str:
    """The last part of a route with an id, which may hold slashes."""
    return _path(request).split("/", 3)[3]


def _error_format(request: Request) -> Callable[[Failure], Json]:
    if _route(request).startswith(_OLLAMA):
        return ollama_error
    anthropic = _route(request).startswith("/v1/messages") or "anthropic-version" in request.headers
    return anthropic_error if anthropic else openai_error


def _json(data: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encoded(data), status, headers, "application/json")
