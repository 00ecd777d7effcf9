"""What happens at each call of a chain: routing, registered ops and private torch calls."""
