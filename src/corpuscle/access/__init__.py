"""Users, groups, shares and the audit log."""
