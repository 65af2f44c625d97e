"""Regular expression search over the stored text."""
