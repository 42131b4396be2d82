"""What the definitions of all tables share."""

import sqlalchemy as sa

metadata = sa.MetaData()
# SQLite numbers rows by itself only for a key that is declared INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
