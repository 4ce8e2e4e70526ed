"""What a stuck rank is stuck on: a file, a socket, a lock, a child or a prompt."""
