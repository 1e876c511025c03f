"""Listens for HTTP."""

import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from yarn_operator.support.addresses import LOOPBACK
from yarn_operator.support.errors import UserError


def metrics_address(address: str, port: int | None) -> str:
    """Metrics name people and jobs, and need no credential. They go beyond loopback only on a port that was named."""
    return address if port else LOOPBACK


@asynccontextmanager
async def serving(
    routes: Iterable[web.RouteDef], address: str, port: int | None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Yields the port, which is a free one unless one is given."""
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port or 0, ssl_context=tls).start()
        except OSError as error:
            raise UserError(f"cannot listen on {address}, port {port or 'any'}: {error.strerror}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
