"""What users ask for: bounds, verdicts, radii, certified scores and batch runs."""
