"""Looking for a counterexample, and for a proof by cases."""
