"""Joins `torpor.images`, which knows only files, to guests and to the catalogue."""
