"""Listing a page, or a sandbox's forks, without reading every row."""

from alembic import op

revision = "listing"
down_revision = "spine"


def upgrade() -> None:
    op.create_index("ix_sandboxes_page", "sandboxes", ["project_id", "state", "number"])
    op.create_index("ix_sandboxes_source_id", "sandboxes", ["source_id"])
