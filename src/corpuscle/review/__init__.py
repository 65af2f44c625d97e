"""Scans, batches and standing questions: cached, token-capped model runs over many documents."""
