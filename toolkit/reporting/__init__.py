"""This package logs and shows what runs produce. Nothing here affects a result."""
