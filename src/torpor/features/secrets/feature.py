"""Secrets: stored sealed, named by sandboxes, and added to their requests on the way out."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from torpor.core.feature import Feature
from torpor.core.host import Host
from torpor.core.idempotency import Receipt, no_receipt
from torpor.core.lifecycle import updating
from torpor.errors import DamagedError, NotFoundError, TorporError
from torpor.features.egress.feature import Egress
from torpor.features.secrets import header_rules, sealing
from torpor.network.credentials import Credential
from torpor.records import secrets
from torpor.records.sandboxes import SandboxRecord
from torpor.records.secrets import SecretRecord
from torpor.records.spec import HEADER_RULES, Spec, check_name


def _not_found(name: str) -> NotFoundError:
    message = f"there is no secret {name[:80]!r}; store it with Secret.set or `torpor secret set`"
    return NotFoundError(message, code="secret_not_found")


class Secrets(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._sealer = sealing.Sealer(host.operator_key)

    async def start(self) -> None:
        self.host.use(Egress).hooks.credentials = self._credentials

    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        """Refuse unknown secrets. A copy may go on naming one that has been deleted, as its source does."""
        known = {each.name for each, _ in await self._of(record)}
        for name in record.spec.secrets:
            if name not in known and name not in (origin.secrets if origin else ()):
                raise _not_found(name)
        return record.spec.changed(secrets=list(dict.fromkeys(record.spec.secrets)))

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        return await self.admit(record, former)

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        config["env"] |= {each.env: each.placeholder for each, _ in await self._of(record) if each.env}

    async def put(
        self,
        project_id: str,
        name: str,
        value: str,
        *,
        hosts: Sequence[str] | None,
        header: str = "Authorization",
        basic_user: str | None = None,
        env: str | None = None,
        unbound: bool = False,
        receipt: Receipt[SecretRecord] = no_receipt,
    ) -> SecretRecord:
        """Store a secret. Without `hosts` this is a rotation, and all but the value stays as it is.

        An `unbound` one may have no hosts. It then goes only where a sandbox's header rules quote it.
        """
        plain = sealing.clean_value(value)
        if hosts is None:
            former = await self.get(project_id, name)
            hosts, header, basic_user, env = former.hosts, former.header, former.basic_user, former.env
            unbound = not hosts
        sealing.check_use(header, basic_user, env)
        record = SecretRecord(
            project_id,
            check_name(name, "name for a secret"),
            [] if unbound and not hosts else sealing.clean_hosts(hosts),
            header,
            basic_user,
            env,
            self._sealer.placeholder(project_id, name),
            self.host.clock.now(),
        )

        def write(connection: sa.Connection) -> None:
            secrets.put(connection, record, self._sealer.seal(record, plain))
            self.host.events.add(
                connection, project_id, None, "secret_set", {"name": name, "hosts": record.hosts}
            )
            receipt(connection, record)

        await self.host.records.write(write)
        await self._tell_guests(project_id, name)
        return record

    async def delete(
        self, project_id: str, name: str, receipt: Receipt[SecretRecord] = no_receipt
    ) -> SecretRecord:
        record = await self.get(project_id, name)

        def write(connection: sa.Connection) -> None:
            secrets.remove(connection, project_id, name)
            self.host.events.add(connection, project_id, None, "secret_deleted", {"name": name})
            receipt(connection, record)

        await self.host.records.write(write)
        await self._tell_guests(project_id, name)
        return record

    async def all(self, project_id: str) -> list[SecretRecord]:
        return [
            each for each, _ in (await self.host.records.read(lambda c: secrets.read(c, project_id))).values()
        ]

    async def get(self, project_id: str, name: str) -> SecretRecord:
        for each in await self.all(project_id):
            if each.name == name:
                return each
        raise _not_found(name)

    async def seal_headers(self, project_id: str, rules: header_rules.Rules) -> tuple[str, list[str]]:
        """Seal header rules.

        Returns what goes into `Spec.extra`, and the secrets that the sandbox must name.
        """
        sealed, names = header_rules.seal(self._sealer, project_id, rules), []
        for host, headers in rules.items():
            for name in header_rules.quoted(headers):
                header_rules.refuse_other_host(await self.get(project_id, name), host)
                names.append(name)
        return sealed, list(dict.fromkeys(names))

    def headers_of(self, record: SandboxRecord) -> header_rules.Rules:
        if sealed := record.spec.extra.get(HEADER_RULES):
            with contextlib.suppress(DamagedError):  # imported from under another operator key
                return header_rules.unseal(self._sealer, record.project_id, sealed)
        return {}

    async def _tell_guests(self, project_id: str, name: str) -> None:
        await self.tell_own_guests(project_id, name)
        await self.host.cluster.secret_changed(project_id, name)

    async def tell_own_guests(self, project_id: str, name: str) -> None:
        for slot, _ in self.host.slots.living():
            if slot.record.project_id == project_id and name in slot.record.spec.secrets:
                with contextlib.suppress(TorporError, TimeoutError):  # it hears at its next wake
                    await updating.reconfigure(self.host, slot.id)

    async def _of(self, record: SandboxRecord) -> list[tuple[SecretRecord, bytes]]:
        if not (names := record.spec.secrets):
            return []
        found = await self.host.records.read(lambda c: secrets.read(c, record.project_id, names))
        return [found[name] for name in names if name in found]

    async def _credentials(self, sandbox_id: str) -> Sequence[Credential]:
        """A sandbox's credentials.

        They are read for each request, so that a rotation on any host counts at once.
        """
        egress = self.host.use(Egress).sandboxes.get(sandbox_id)
        own = await self._of(egress.record) if egress else []
        for record, _ in own:  # parsing many long lists at one go would stall the event loop
            sealing.hosts_of(record)
            await asyncio.sleep(0)
        by_name = {record.name: (record, sealed) for record, sealed in own}

        def reveal(name: str, host: str) -> str:
            if name not in by_name:
                raise _not_found(name)
            header_rules.refuse_other_host(by_name[name][0], host)
            return self._sealer.open(*by_name[name]).decode()

        found = header_rules.credentials(self.headers_of(egress.record), reveal) if egress else []
        for record, sealed in own:
            try:
                found.append(sealing.credential(record, self._sealer.open(record, sealed)))
            except DamagedError as error:  # it must spoil only the requests to its own hosts
                found.append(dataclasses.replace(sealing.credential(record, b""), failure=error))
        return found
