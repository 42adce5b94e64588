"""Speed and accuracy against the peers. docs/performance.md has the method and the figures."""
