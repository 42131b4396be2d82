"""The daemon's database. Most modules hold the tables of one subject, and plain functions on a connection.

database, postgres      transactions: on SQLite for a single host, and on PostgreSQL for a fleet
schema, migrations/     what all tables share, and Alembic's revisions
stamp, mirror           detect records that have gone back in time, and keep a copy for repair
sqlite_files            reads and copies SQLite databases as files
spec, listing           a sandbox's settings as stored, and pages of sandboxes
"""
