"""Office, OpenDocument and iWork parsers."""
