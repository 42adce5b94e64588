"""The doors in. Each makes a float graph, and imports its framework only when it is used."""
