from support.webhooks import receiver  # noqa: F401
