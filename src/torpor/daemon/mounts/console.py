"""The console's pages, and what a browser may do without a key: sign in, and use an approval's link."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import Field

from torpor.console import pages
from torpor.console.origins import SameSiteOnly
from torpor.core import principal
from torpor.core.host import Host
from torpor.core.principal import Principal, Role
from torpor.errors import TorporError
from torpor.features.approvals import links, views
from torpor.features.approvals.asks import bounded_text
from torpor.features.approvals.decisions import ApprovalDecisions
from torpor.features.auth.sign_ins import SignIns
from torpor.records.approvals import Status
from torpor.routes.common import Body, make_router
from torpor.routes.v1.approvals import Approve

router = make_router("console")
router.prefix, router.include_in_schema = "", False


class Code(Body):
    code: str = Field(max_length=256)


class Decision(Approve):
    name: Annotated[str, bounded_text("name", 64)] = ""


def mount(app: FastAPI) -> None:
    app.include_router(router)
    app.add_middleware(SameSiteOnly)


@router.get("/")
@router.get("/console")
async def to_console() -> Response:
    return RedirectResponse("/console/")


@router.get("/console/")
def console_page() -> Response:
    return pages.page("app.js")


@router.get("/console/assets/{name:path}")
def console_asset(name: str, request: Request) -> Response:
    return pages.asset(name, request.headers.get("if-none-match"))


@router.post("/console/session")
async def open_session(body: Code, request: Request) -> Response:
    host: Host = request.app.state.host
    return JSONResponse({"key": await host.use(SignIns).redeem(body.code)}, headers=pages.HEADERS)


async def _shown(host: Host, approval_id: str, token: str, *, whole: bool) -> dict[str, Any]:
    approval = await links.follow(host, approval_id, token)
    shown = {"approval": views.view(host, approval).model_dump(mode="json")}
    return shown | ({"exhibits": (await views.exhibits(host, approval)).model_dump()} if whole else {})


@router.api_route("/a/{approval}/{token}", methods=["GET", "HEAD"])
async def link_page(approval: str, token: str, request: Request, brief: bool = False) -> Response:
    """Show an approval.

    Opening a link decides nothing, since mail scanners and chat previews open links too.
    """
    host: Host = request.app.state.host
    if request.headers.get("accept") == "application/json":
        return JSONResponse(await _shown(host, approval, token, whole=not brief), headers=pages.HEADERS)
    try:
        return pages.page("link.js", await _shown(host, approval, token, whole=True))
    except TorporError as error:
        if "text/html" not in request.headers.get("accept", ""):
            raise
        return pages.page("link.js", {"error": error.to_json()}, error.status)


@router.post("/a/{approval}/{token}/{verb}")
async def decide_by_link(
    approval: str, token: str, verb: Literal["approve", "deny"], body: Decision, request: Request
) -> Response:
    host: Host = request.app.state.host
    found = await links.follow(host, approval, token)
    name = f"{body.name.strip()} (by link)" if body.name.strip() else "link"
    principal.current.set(Principal(found.project_id, Role.REVIEWER, name))
    status = Status.APPROVED if verb == "approve" else Status.DENIED
    await host.use(ApprovalDecisions).decide(
        found, status, name, body.comment, always=body.always and verb == "approve"
    )
    return JSONResponse((await _shown(host, approval, token, whole=False))["approval"], headers=pages.HEADERS)
