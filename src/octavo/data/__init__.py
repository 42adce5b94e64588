"""Users' data: `files` reads it, and `samples` turns it, or built-in data, into a graph's inputs."""
