"""Generates text: from a prompt and its options, through a search that the scheduler runs, to tokens and their text."""
