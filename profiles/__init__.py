"""The shipped cost tables, installed as the package ``mlpfuse.profiles``."""
