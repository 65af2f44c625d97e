"""Production volumes, their numbering, load files and privilege logs."""
