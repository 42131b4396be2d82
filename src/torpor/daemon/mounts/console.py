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
from torpor.features.approvals import evidence, links, views
from torpor.features.approvals.asks import bounded_text
from torpor.features.approvals.decisions import ApprovalDecisions
from torpor.features.auth.sign_ins import SignIns
from torpor.records.approvals import ApprovalRecord, Status
from torpor.routes.common import Body, Streamed, make_router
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


async def _reviewing(host: Host, approval_id: str, token: str, name: str = "link") -> ApprovalRecord:
    """Follow a link, and act as its reviewer from here on."""
    found = await links.follow(host, approval_id, token)
    principal.current.set(Principal(found.project_id, Role.REVIEWER, name))
    return found


@router.api_route("/a/{approval}/{token}", methods=["GET", "HEAD"])
@router.api_route("/a/{approval}/{token}/", methods=["GET", "HEAD"])
@router.get("/a/{approval}")  # a link that was cut short is told so
@router.get("/a/{approval}/")
async def link_page(approval: str, request: Request, token: str = "", brief: bool = False) -> Response:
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


@router.get("/a/{approval}/{token}/file")
async def link_file(approval: str, token: str, path: str, request: Request, whole: bool = False) -> Response:
    host: Host = request.app.state.host
    found = await _reviewing(host, approval, token)
    return Streamed(evidence.read(host, found, path, whole=whole), headers=pages.HEADERS)


@router.get("/a/{approval}/{token}/changes")
async def link_changes(approval: str, token: str, request: Request) -> Response:
    host: Host = request.app.state.host
    found = await evidence.changes(host, await _reviewing(host, approval, token))
    return Response(found.as_json(), headers=pages.HEADERS, media_type="application/json")


@router.post("/a/{approval}/{token}/{verb}")
async def decide_by_link(
    approval: str, token: str, verb: Literal["approve", "deny"], body: Decision, request: Request
) -> Response:
    host: Host = request.app.state.host
    name = f"{body.name.strip()} (by link)" if body.name.strip() else "link"
    found = await _reviewing(host, approval, token, name)
    status = Status.APPROVED if verb == "approve" else Status.DENIED
    await host.use(ApprovalDecisions).decide(
        found, status, name, body.comment, always=body.always and verb == "approve"
    )
    return JSONResponse((await _shown(host, approval, token, whole=False))["approval"], headers=pages.HEADERS)
