"""What the daemon remembers. A module holds the tables of one subject and plain functions on a connection."""
