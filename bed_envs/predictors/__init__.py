"""Predictive models: each turns a state into a belief about targets."""
