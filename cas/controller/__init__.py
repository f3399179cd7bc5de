"""Budgets, plans and strategies, as plain values and functions."""
