"""The tools. Each is declared once, and becomes a method, a command, a route and an action."""
