"""`predict`: from text to a plan's inputs, and from its outputs to answers."""
