"""Comparing a model across ranks before DDP is built."""
