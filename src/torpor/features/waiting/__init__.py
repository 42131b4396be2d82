"""Keeps the time that a running guest spends waiting for a reply off its meter. Its state does not change.

freezer      freezes it in slices that are too short to make a timer late
gathering    hands it a slow stream in bursts, so that it can be frozen in between
feature      gives each waiting guest those two
"""
