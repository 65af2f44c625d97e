"""Authenticates tokens and OIDC identities."""
