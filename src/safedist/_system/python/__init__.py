"""The stacks and the source of Python's threads, and the native means of stopping them."""
