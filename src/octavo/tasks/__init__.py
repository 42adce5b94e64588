"""`predict`: from text or images to a plan's inputs, and from its outputs to answers."""
