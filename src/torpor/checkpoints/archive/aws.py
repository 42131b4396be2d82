"""The AWS settings of a bucket: where its credentials come from, its region and its endpoint.

obstore reads keys and the usual roles from the environment, and takes anything else to mean an instance's
role. botocore reads the rest, so a cloud's metadata address is asked only where the settings name it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from torpor.errors import InvalidError

if TYPE_CHECKING:
    from obstore.store import S3Credential

# The variables of each role that obstore can assume by itself.
_ROLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
# obstore asks again 5 minutes before the end, and botocore renews what has less than 10 minutes left.
_CREDENTIAL_LIFETIME = timedelta(minutes=9)
_NONE_FOUND = (
    "TORPOR_ARCHIVE_URL names a bucket, but there are no credentials; set AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or AWS_METADATA_ENDPOINT to use an instance's role"
)


def bad_setting(message: str) -> InvalidError:
    return InvalidError(message, code="invalid_setting")


class Provider:
    """Credentials from botocore: those of a profile, or of a container's URL."""

    def __init__(self) -> None:
        import botocore.session  # it is slow to load, and keys in the environment do without it
        from botocore.configprovider import ConfiguredEndpointProvider

        self._session = botocore.session.get_session()
        with _translated():
            profile = self._session.get_scoped_config()
            self._session.get_component("credential_provider").remove("iam-role")
            self.region: str | None = profile.get("region")
            self.endpoint: str | None = ConfiguredEndpointProvider(
                self._session.full_config, profile, "s3"
            ).provide()

    def is_empty(self) -> bool:
        with contextlib.suppress(ConnectionError), _translated():  # a source that is down still counts
            return self._session.get_credentials() is None
        return False

    def __call__(self) -> S3Credential:
        """The current credentials. Raises ConnectionError if their source cannot be reached."""
        with _translated():
            if (source := self._session.get_credentials()) is None:
                raise bad_setting(_NONE_FOUND)
            found = source.get_frozen_credentials()
        return {
            "access_key_id": found.access_key,
            "secret_access_key": found.secret_key,
            "token": found.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFETIME,
        }


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except (
        exceptions.CredentialRetrievalError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
    ) as error:
        raise ConnectionError(f"its credentials cannot be had: {error}") from None
    except (exceptions.BotoCoreError, exceptions.ClientError, OSError, ValueError, KeyError) as error:
        advice = "check AWS_PROFILE and its files, or the AWS_CONTAINER_* variables"
        raise bad_setting(f"the bucket's credentials cannot be read ({str(error)[:200]}); {advice}") from None


def _provider() -> Provider | None:
    """The provider of credentials, or None where obstore finds them by itself."""
    env = os.environ
    if ("AWS_ACCESS_KEY_ID" in env) != ("AWS_SECRET_ACCESS_KEY" in env):
        raise bad_setting("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for TORPOR_ARCHIVE_URL")
    if "AWS_ACCESS_KEY_ID" in env:
        return None
    if "AWS_PROFILE" not in env:
        if any(all(name in env for name in role) for role in _ROLES):
            return None
        if "AWS_WEB_IDENTITY_TOKEN_FILE" in env:
            raise bad_setting("AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN, the role to assume")
        if "AWS_METADATA_ENDPOINT" in env and "AWS_CONTAINER_CREDENTIALS_FULL_URI" not in env:
            return None
    if not (provider := Provider()).is_empty():
        return provider
    if "AWS_METADATA_ENDPOINT" not in env:
        raise bad_setting(_NONE_FOUND)
    return None


def read_settings() -> tuple[Provider | None, dict[str, Any]]:
    """The source of credentials, and obstore's config. It sends no request to the bucket."""
    env = os.environ
    for name in [name for name, value in env.items() if name.startswith("AWS_") and not value]:
        del env[name]  # both libraries would take an empty one for a choice
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[!-~]*", env.get(name, "")):
            raise bad_setting(f"{name} holds a space, a line break or another character that it cannot")
    provider, config = _provider(), {}
    if provider and provider.region and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & env.keys():
        config["region"] = provider.region
    endpoints = {name: env.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")}
    endpoints["the profile's endpoint_url"] = provider.endpoint if provider else None
    for name, value in endpoints.items():
        if value:
            if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", value, re.ASCII):
                raise bad_setting(f"{name} must be a URL such as https://s3.example.com")
            return provider, config | {"endpoint": value}
    return provider, config
