"""Softmax explained: what `explain`, the plots and the explorer show. No verdict rests on it."""
