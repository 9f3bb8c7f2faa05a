"""The data pipeline, from files to rows of tokens. Start reading at `pipeline.py`."""
