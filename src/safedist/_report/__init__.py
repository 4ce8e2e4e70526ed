"""A verdict as text, JSON and files. Imports no torch."""
