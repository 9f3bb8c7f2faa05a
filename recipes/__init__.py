"""Recipes: single files to launch as they are, or to copy and adapt."""
