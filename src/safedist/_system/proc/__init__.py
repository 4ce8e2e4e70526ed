"""What /proc and the kernel say about processes, their threads and their files."""
