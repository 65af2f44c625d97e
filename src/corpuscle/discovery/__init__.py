"""Legal discovery: term reports, duplicates, threads, tags, samples and productions."""
