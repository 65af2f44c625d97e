"""Reads and writes users' CSV, XLSX, JSONL and Parquet files."""
