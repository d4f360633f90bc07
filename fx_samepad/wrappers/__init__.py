"""Modules that stock tracing cannot see through: prove what they do, then convert them."""
