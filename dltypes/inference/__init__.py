"""Shape and type inference: what a graph returns, and what it requires of its inputs."""
