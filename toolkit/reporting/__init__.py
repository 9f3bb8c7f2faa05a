"""Showing, logging and comparing what runs produce. Nothing here affects a result."""
