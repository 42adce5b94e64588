"""Fills a float graph's cast slots. It is handed a function when it must run the graph."""
