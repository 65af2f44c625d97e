"""Classifies every document in a scope against one criterion."""
