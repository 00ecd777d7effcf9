"""Timing candidates, and choosing among them."""
