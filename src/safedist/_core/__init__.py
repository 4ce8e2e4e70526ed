"""The proof that a job cannot go on, and the one door to ending it early. Pure."""
