"""The hierarchical Bayesian regression."""
