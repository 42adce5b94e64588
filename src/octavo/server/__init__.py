"""The HTTP server. A request passes the gate, a route turns it into items, and its model's batcher runs them."""
