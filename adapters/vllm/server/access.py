"""Who can reach the server: this machine alone, or whoever has the API key."""

import argparse
import logging

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from maxtext_vllm.errors import ConfigError

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# Probes and scrapers send no key. Every other path needs it, whether or not it has a route.
OPEN_PATHS = frozenset({"/health", "/metrics", "/ping"})


def api_keys(args: argparse.Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def choose_host(args: argparse.Namespace) -> None:
    """Checks the API key's flags, and listens on loopback if there is no key and no host.

    vLLM would listen on every interface, with or without a key.
    """
    if not all(args.api_key or ()):
        raise ConfigError("--api-key is empty, which would let anyone in. Give a key, or drop it.")
    if envs.VLLM_API_KEY == "" and not args.api_key and args.host not in (None, LOOPBACK):
        raise ConfigError("VLLM_API_KEY is empty, which would let anyone in. Set it, or unset it.")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise ConfigError(
            "vLLM's Rust front end has none of maxtext-vllm's checks of keys and requests. Unset "
            "VLLM_USE_RUST_FRONTEND."
        )
    keys = api_keys(args)
    if keys and args.grpc:
        raise ConfigError("--grpc checks no API key. Drop --grpc, or the key.")
    if args.host is None and not (keys or args.uds):
        args.host = LOOPBACK


def _say_who_can_reach(args: argparse.Namespace) -> None:
    if args.host == LOOPBACK and not api_keys(args):
        logger.info(
            "Listening on %s, which only this machine can reach. To serve others, start with "
            "--host 0.0.0.0 --api-key KEY.",
            LOOPBACK,
        )


class RequiresKey:
    """Middleware that asks for the API key on all but the open paths.

    vLLM's own asks for it only under a few prefixes, such as /v1.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._keys: AuthenticationMiddleware | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys is None:
            args = scope["app"].state.args
            self._keys = AuthenticationMiddleware(self._app, api_keys(args))
            _say_who_can_reach(args)
        if (
            not self._keys.api_tokens
            or _is_open(scope)
            or self._keys.verify_token(Headers(scope=scope))
        ):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    if scope["type"] == "lifespan" or get_route_path(scope).removesuffix("/") in OPEN_PATHS:
        return True
    # A browser's preflight carries no key. The CORS middleware answers it, and no route sees it.
    preflight = {"origin", "access-control-request-method"}
    return scope.get("method") == "OPTIONS" and preflight <= set(Headers(scope=scope))
