"""Servers in which each request chooses its own steering.

`catalogue`, `edit_table`, `errors`, `limits` and `names` serve any engine, so they import neither
transformers nor FastAPI.
"""
