"""Means and totals of areas, with their intervals."""
