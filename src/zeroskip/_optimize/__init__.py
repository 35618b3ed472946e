"""Searches for the fastest model within an accuracy budget."""
