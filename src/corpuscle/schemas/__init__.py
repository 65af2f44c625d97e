"""Tables, results, settings and errors."""
