"""Batch files: read rows, keep the server full, and write a record for each."""
