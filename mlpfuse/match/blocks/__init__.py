"""Finds blocks: layers with the residuals, norms, gates, joins and dropout around them."""
