"""From an fx graph to the chains and blocks in it."""
