"""The authority of the server's own certificate, for `torpor trust`. It is public, so it takes no key."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response

from torpor import authorities
from torpor.errors import NotFoundError
from torpor.features.serving import Serving


def mount(app: FastAPI) -> None:
    async def get_authority(request: Request) -> Response:
        if (authority := request.app.state.host.use(Serving).authority) is None:
            raise NotFoundError("this server has not made its own certificate")
        return Response(authority.certificate, media_type="application/x-pem-file")

    app.add_api_route(f"/{authorities.FILE}", get_authority, include_in_schema=False)
