"""Derivatives of any order, for a backend that compiles graphs of primitives."""
