"""Measuring engines against each other."""
