"""Plots and the explorer."""
