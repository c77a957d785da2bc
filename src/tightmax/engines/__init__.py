"""Ways to push bounds through a graph. No engine names an operator."""
