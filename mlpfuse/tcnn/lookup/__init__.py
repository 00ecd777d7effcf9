"""Looking up a grid's table, with derivatives of every order."""
