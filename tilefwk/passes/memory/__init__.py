"""Addresses. Whatever is never live together shares bytes."""
