"""Arithmetic on encoded weights: the C core, and the plain torch reference that checks it."""
