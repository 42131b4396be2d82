"""The daemon's half of background saves. `saver` decides when to save, and `transfer` runs one save."""
