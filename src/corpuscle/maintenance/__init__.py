"""Compaction, garbage collection, holds, purge, verification and model downloads."""
