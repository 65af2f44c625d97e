"""The tables that SQL queries can read."""
