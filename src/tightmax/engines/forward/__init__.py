"""The forward pass, which carries a zonotope through the graph."""
