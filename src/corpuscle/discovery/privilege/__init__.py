"""Privilege screening and clawback."""
