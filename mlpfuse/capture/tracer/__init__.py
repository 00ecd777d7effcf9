"""Runs a method on proxies, to learn its fx graph and its guards."""
