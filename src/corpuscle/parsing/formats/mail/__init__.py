"""Email and mailbox parsers."""
